profiler:
  _target_: runner.callbacks.Profiler
  trace_steps: 0  # above 0, also write a torch trace of that many steps
