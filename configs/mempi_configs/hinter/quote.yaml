_target_: mempi.bank.quoting.QuotingHinter
max_steps: 4 # decisive steps in a hint
partial: false # also quote episodes that made progress and then failed
