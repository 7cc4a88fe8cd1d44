# The install scripts source this, after setting $tools to the folder that they install into.

# Creates the environment $tools/NAME from conda-forge, unless an earlier run has completed it.
conda() {
    local name=$1
    shift
    [ -e "$tools/$name/.done" ] && return
    rm -rf "${tools:?}/$name"
    micromamba create --quiet --yes --prefix "$tools/$name" --override-channels -c conda-forge "$@"
    touch "$tools/$name/.done"
}
