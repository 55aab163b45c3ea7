"""`morph-trl serve`: one model behind OpenAI's protocol. `app.py` is the HTTP side, and `engine.py` the model's."""
