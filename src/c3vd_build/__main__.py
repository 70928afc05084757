from c3vd_build.cli.main import main

if __name__ == "__main__":
    main(prog_name="c3vd-build")
