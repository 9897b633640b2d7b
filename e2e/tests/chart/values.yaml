image: ""  # The agent's. It needs sh, sleep and cat.
