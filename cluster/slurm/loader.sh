# Arguments: a folder to make, then the agent's. The folder is removed on every way out.
folder=$1
shift
quit() {
	trap '' HUP INT TERM PIPE
	rm -rf "$folder"
	exit 1
}
trap quit HUP INT TERM PIPE
mkdir -m 700 "$folder" || quit
echo "lockstep $SLURM_STEP_ID $SLURMD_NODENAME"

# The driver writes a line once sbcast has delivered the binary, which then runs without a name.
read -r _ && chmod 700 "$folder/lockstep" && command exec 3<"$folder/lockstep" || quit
rm -rf "$folder"
exec /proc/self/fd/3 "$@" </dev/null
