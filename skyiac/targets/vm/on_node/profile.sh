# What scripts get on a machine, beside the agent's own profile. A container has its image's tools instead.
export PATH="/var/lib/skyiac/bin:$HOME/sky-user-env/bin:$PATH"
if [ -d /usr/local/cuda/bin ]; then export PATH="$PATH:/usr/local/cuda/bin"; fi
