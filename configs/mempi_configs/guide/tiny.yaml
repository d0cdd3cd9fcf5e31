defaults:
  - smollm2
  - _self_

model: tiny
prompt:
  max_prompt_tokens: ${oc.select:env.guide_tokens,1024} # a token is a byte
