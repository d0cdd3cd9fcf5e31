_target_: ??? # a class with mempi's Agent interface; add its options with +agent.name=value
