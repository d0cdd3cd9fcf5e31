_target_: mempi_eval.tracking.Tracker # the run folder alone, which every logger also fills
