_target_: mempi.runtime.metrics.Tracker # the run folder alone, which every logger also fills
