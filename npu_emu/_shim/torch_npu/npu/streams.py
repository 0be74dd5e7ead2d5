from npu_emu.runtime.streams import Event, ExternalEvent, ExternalStream, Stream, SyncLaunchStream
