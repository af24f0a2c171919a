# Arguments: a directory to make, then the agent's. The directory is removed on every way out.
directory=$1
shift
quit() {
	trap '' HUP INT TERM PIPE
	rm -rf "$directory"
	exit 1
}
trap quit HUP INT TERM PIPE
mkdir -m 700 "$directory" || quit
echo "lockstep $SLURM_STEP_ID $SLURMD_NODENAME"

# The driver writes a line once sbcast has delivered the binary, which then runs without a name.
read -r _ && chmod 700 "$directory/lockstep" && command exec 3<"$directory/lockstep" || quit
rm -rf "$directory"
exec /proc/self/fd/3 "$@" </dev/null
