from finetune.adapt import commands
from finetune.cli import app, main

app.command()(commands.adapt)
app.command()(commands.serve)

if __name__ == "__main__":
    main()
