_target_: mempi.agents.local.LocalAgent
model: google/flan-t5-base # any causal or seq2seq model
mode: rank # or write; it also writes wherever no actions are listed
# {actions} lists the admissible actions, and {done} those taken so far, without the observations that {history} has.
template: "{hint}Task: {task}\n{history}{observation}\nNext action:"
hint_template: "Hint: {hint}\n" # fills {hint} when there is one
ranking_heat: 5.0 # exploring multiplies the temperature by this when it ranks, as whole actions' scores lie far apart
length_penalty: 0.0 # ranking divides a log-likelihood by its tokens to this power; 0 favours short actions
history_steps: 4
max_prompt_tokens: 512
max_action_tokens: 24
batch_tokens: null # prompt tokens scored at once; null: 1,024 on a CPU, and more on a GPU, by its memory
device: auto
dtype: auto
cache: null # a file in which runs share the model's scores
prefix_cache_mib: 512 # lets a causal model read only what is new in an episode's next prompt
thinking_tokens: 8192 # more for a reply, if the model thinks first
chat_template_kwargs: {} # such as {enable_thinking: false}
