"""`python -m jaxsim`."""

from jaxsim._cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
