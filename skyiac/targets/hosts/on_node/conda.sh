# Gives a task that calls conda one of its own, where the machine has none.
skyiac_conda() {
  [ -x ~/miniconda3/bin/conda ] && return
  echo "skyiac: installing conda (Miniforge), which happens once." >&2
  curl -fsSL -o ~/.miniforge.sh \
    "https://github.com/conda-forge/miniforge/releases/download/25.3.1-0/Miniforge3-Linux-$(uname -m).sh" &&
    bash ~/.miniforge.sh -b -u -p ~/miniconda3 >/dev/null && rm ~/.miniforge.sh
}
if [ -n "${SKYIAC_CONDA-}" ] && ! type -P conda >/dev/null; then skyiac_conda || exit; fi
if [ -x ~/miniconda3/bin/conda ]; then
  export CONDA_ALWAYS_YES=true
  . ~/miniconda3/etc/profile.d/conda.sh
  conda activate base
fi
unset -f skyiac_conda
