# Arguments: a job's name, then salloc's options. It prints the job's id once that is granted,
# and gives the job up when it reads a line or its input closes.
name=$1
shift

# No signal may reach salloc: its handler can deadlock, and then the job stays for ever.
trap '' INT

# While the job is queued, a watcher has the input. It may see the end before salloc has submitted.
exec 3<&0
{
	read -r _
	for pause in 1 2 4 8 16; do
		sleep $pause && kill -0 $$ || exit
		scancel --name="$name"
	done
} <&3 >/dev/null 2>&1 &

# Without a line the driver has died, and loaders need a moment to clean up before Slurm kills them.
granted='kill $1; echo "lockstep $SLURM_JOB_ID"; read -r _ || sleep 2'
salloc --job-name="$name" "$@" /bin/sh -c "$granted" lockstep $!
