_target_: mempi.bank.hinters.reflecting.LlmHinter
modes: [single, pair, multi] # one hint from each that a task's episodes allow
max_steps: 3 # decisive steps of a trajectory that the reflection sees in full
max_traces: 4 # in a multi reflection
max_tokens: 64
steps_template: null # replaces the prompt that picks the steps: {task}, {trace}, {count}
hint_template: null # replaces the prompt that reflects: {task}, {traces}, {focus}
max_system_chars: 8000 # of a conversation's system prompt that the model sees
verbatim: false # let a hint keep the identifiers that it copies from a conversation
