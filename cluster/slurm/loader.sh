# Arguments: a folder to make, then the agent's. The folder is removed on every way out.
folder=$1
shift
mkdir -m 700 "$folder" || exit
trap 'rm -rf "$folder"' EXIT
trap 'exit 1' HUP INT TERM PIPE
echo "lockstep $SLURM_STEP_ID $SLURMD_NODENAME"

# The driver writes a line once sbcast has delivered the binary, which then runs without a name.
read -r _ && chmod 700 "$folder/lockstep" && exec 3<"$folder/lockstep" || exit
rm -rf "$folder"
exec /proc/self/fd/3 "$@" </dev/null
