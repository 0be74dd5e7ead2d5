"""How a kernel is split over the vector cores and cut into tiles."""
