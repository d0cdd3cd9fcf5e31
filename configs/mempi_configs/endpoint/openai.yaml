_target_: mempi.llm.endpoint.Endpoint
model: ???
base_url: ??? # such as http://localhost:8000/v1
api_key_env: OPENAI_API_KEY # the variable that holds the key, if one is needed
concurrency: 32 # as many as rollout.batch_size has in play
requests_per_minute: null
tokens_per_minute: null
timeout: 120
retries: 6
backoff_seconds: 1.0 # doubles with each retry
input_price: 0.0 # for a million tokens
output_price: 0.0
cached_input_price: null # of tokens read from a prompt cache; null: input_price
cache_write_price: null # of tokens that the server reports writing to one; null: 1.25 times input_price
extra_body: {} # sent with every request
thinking_tokens: 8192 # more for a reply, if the model thinks first
chat_template_kwargs: {} # such as {enable_thinking: false}
