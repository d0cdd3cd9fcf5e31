_target_: mempi.bank.hinters.quoting.QuotingHinter
max_steps: 4 # decisive steps in a hint
skip: null # a regular expression for the start of actions that are never decisive, such as "go to|open"
partial: false # also quote episodes that made progress and then failed
verbatim: false # quote a conversation's calls as they were made, with that case's ids and values
