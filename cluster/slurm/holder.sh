# Arguments: a job's name, then salloc's options. It prints the job's id once that is granted,
# and gives the job up, granted or queued, when its input closes.
name=$1
shift

# No signal may reach salloc: its handler can deadlock, and then the job stays for ever.
trap '' INT
exec 3<&0
{
	read -r _
	for pause in 1 2 4 8 16; do
		sleep $pause
		scancel --name="$name"
	done
} <&3 >/dev/null 2>&1 &
trap 'kill $!' EXIT

salloc --job-name="$name" "$@" /bin/sh -c 'echo "lockstep $SLURM_JOB_ID"; read -r _ || true'
