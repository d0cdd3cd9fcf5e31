"""The default learner, for Stage 2 and for live feedback.

evidence -> critic -> each task's group of hints, with their values -> advantages -> the guide's two heads
"""
