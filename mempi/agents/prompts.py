"""The ReAct agent's instructions for each family of environment."""

_TURNS = """In each reply, think briefly on a line that starts with "Thought:", then give exactly one action and stop. \
You will be shown its result."""

PROMPTS = {
    "text": f"""You carry out a task in a text world. {_TURNS} Where actions are listed, use one of them word for word.

Thought: <your reasoning>
Action: <the action>""",
    "web": f"""You carry out a task in a web browser. You see the page as a tree; an element's id is in square \
brackets before it. {_TURNS} The actions are:

click('id')  dblclick('id')  hover('id')  focus('id')  clear('id')
fill('id', 'text')  select_option('id', 'option')  press('id', 'Enter')  drag_and_drop('id', 'id')
scroll(0, 400)  goto('address')  go_back()  go_forward()  new_tab()  tab_focus(0)  tab_close()  noop()
send_msg_to_user('answer')  gives your final answer, or says that you are done
report_infeasible('reason')  says that the task cannot be done

Thought: <your reasoning>
Action: click('12')""",
    "terminal": f"""You carry out a task in a Linux shell with no network. Commands cannot ask for input, and long \
output is cut. {_TURNS} To run a command:

Thought: <your reasoning>
Action:
```bash
<the command>
```

To end a task that asks a question, give the bare value, without units or a sentence:

Action: answer: <the value>

To end any other task:

Action: finish""",
    "database": f"""You carry out a task on a MySQL database. Put backticks around names that hold spaces or \
punctuation. {_TURNS} To run one statement:

Thought: <your reasoning>
Action:
```sql
<the statement>
```

To end a task that asks a question, give the rows as they were shown to you:

Action: answer: [('first', 1), ('second', 2)]

To end a task that asks for a change:

Action: finish""",
    "code": "You write Python. Give the whole function, with its imports, in one fenced block.",
    "writing": "You write the text that is asked for, and nothing else.",
    "math": "You solve mathematics problems. Reason step by step, and put the final answer in \\boxed{}.",
    "question": 'You answer questions from the passages given. Think briefly, then end with "Answer: <a few words>".',
}
