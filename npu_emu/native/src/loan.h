// Lending npu tensors to CPU kernels. A loan is a CPU tensor over the same bytes, so nothing is copied,
// and the npu tensor itself is never altered, so threads may share it.
#pragma once

#include <c10/util/SmallVector.h>

#include "common.h"

namespace npu_emu {

// The loans of one operator call.
class Loans {
 public:
  struct Loan {
    Tensor npu, host;
    const c10::StorageImpl* twin;  // null for a tensor made of others, whose parts have loans of their own
    bool written;
  };

  ~Loans();

  // A tensor passed twice gets one loan: kernels compare `out` with their inputs by identity.
  // Looking for it is linear, so members of lists do without.
  Tensor lend(const Tensor& tensor, bool written, bool look_up);

  // The npu tensor for a result.
  Tensor take(Tensor result, DeviceIndex device);

  // Passes on what a kernel did to its written arguments besides writing: resizing, conjugating, re-pointing.
  // A kernel in Python may resize the others too.
  void settle(bool in_python);

  c10::SmallVector<Loan, 6> all;

 private:
  // The npu storage that was lent as this twin, if any.
  Storage lender_of(const Storage& twin) const;
};

// Raises if a CPU tensor reaches past the end of its storage, where a kernel would crash the interpreter.
void check_in_bounds(const Tensor& tensor);

// A CPU tensor over the bytes of `tensor`, or `tensor` itself if it is not on the npu.
inline Tensor on_host(const Tensor& tensor) { return Loans().lend(tensor, false, false); }

}  // namespace npu_emu
