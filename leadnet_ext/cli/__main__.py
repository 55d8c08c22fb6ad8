"""``python -m leadnet_ext.cli``, the form that ``torchrun -m`` takes."""

from leadnet_ext.cli import main

if __name__ == "__main__":
    main()
