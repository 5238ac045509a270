"""Train a recipe: `torchrun train.py recipe=llama8b`. `--help` lists the options."""

from myelin.trainer.launch import main

if __name__ == "__main__":
    main()
