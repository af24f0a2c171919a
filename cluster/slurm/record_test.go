package slurm

import (
	"fmt"
	"math"
	"strings"
	"testing"
)

func TestParseRecords(t *testing.T) {
	got := parseRecords("NodeName=a OS=Linux 6.1 #1 SMP  CfgTRES=cpu=2,mem=4G State=DOWN+DRAIN Reason=was State=IDLE\n\nNodeName=b Power= \n")
	wantEqual(t, got, []record{
		{"NodeName": "a", "OS": "Linux", "CfgTRES": "cpu=2,mem=4G", "State": "DOWN+DRAIN", "Reason": "was"},
		{"NodeName": "b", "Power": ""},
	})
}

var gresCases = map[string]string{
	"":                                  "nothing",
	"(null)":                            "nothing",
	"N/A":                               "nothing",
	"gpu:2,ssd:0":                       "2 GPUs",
	"gpu:a100:4(S:0-1),gpu:1g.5gb:7":    "11 GPUs",
	"gpu:2080:1":                        "1 GPU",
	"gpu:(null):2(IDX:0,3),nic:1":       "2 GPUs, 1 nic",
	"gpu:0(IDX:N/A)":                    "nothing",
	"gpu:2(IDX:0-1),ssd(CNT:3)":         "2 GPUs, 3 ssd",
	"gres:gpu:2,gres:ssd:1":             "2 GPUs, 1 ssd",
	"gres/gpu:h100=8,gres/fpga":         "8 GPUs, 1 fpga",
	"bandwidth:lustre:no_consume:4M,x2": "4194304 bandwidth, 1 x2",
}

func TestParseGRES(t *testing.T) {
	for list, want := range gresCases {
		if got := parseGRES(list).String(); got != want {
			t.Errorf("%q is %s, want %s", list, got, want)
		}
	}
}

const jobDetails = `JobId=7 JobName=Nodes=x
   NumNodes=3 NumCPUs=13 NumTasks=3
   JOB_GRES=gpu:4
     Nodes=a[0-1] CPU_IDs=0-3,8,10 Mem=2048 GRES=gpu:2(IDX:0,3)
     Nodes=b CPU_IDs=5 Mem=0 GRES=
   MinCPUsNode=1
`

func TestParseHoldings(t *testing.T) {
	wantEqual(t, fmt.Sprint(describeHoldings(jobDetails)), "[a[0-1]: 6 CPUs, 2 GPUs b: 1 CPU]")
}

func describeHoldings(text string) (lines []string) {
	for _, h := range parseHoldings(text) {
		lines = append(lines, fmt.Sprintf("%s: %v", h.hostlist, h.each))
	}
	return lines
}

// FuzzParseRecords checks that records survive being written out and read again.
func FuzzParseRecords(f *testing.F) {
	f.Add("NodeName=a OS=Linux 6.1 CfgTRES=cpu=2\nA=1 A=2 =")
	f.Fuzz(func(t *testing.T, text string) {
		var again strings.Builder
		for _, r := range parseRecords(text) {
			for key, value := range r {
				fmt.Fprintf(&again, "%s=%s ", key, value)
			}
			again.WriteByte('\n')
		}
		wantEqual(t, parseRecords(again.String()), parseRecords(text))
	})
}

func wantCount(t *testing.T, n float64) {
	t.Helper()
	if !(n >= 0) || math.IsInf(n, 0) || n != math.Trunc(n) {
		t.Errorf("%v is not a count", n)
	}
}

func FuzzParseGRES(f *testing.F) {
	for list := range gresCases {
		f.Add(list)
	}
	f.Fuzz(func(t *testing.T, list string) {
		r := parseGRES(list)
		wantCount(t, r.GPUs)
		for name, count := range r.Custom {
			if wantCount(t, count); name == "" || name == "gpu" || strings.ContainsAny(name, ",:") {
				t.Errorf("%q cannot be asked for again", name)
			}
		}
	})
}

func FuzzParseHoldings(f *testing.F) {
	f.Add(jobDetails)
	f.Add(" Nodes=a CPU_IDs=9-2,-,0-99999999999 Mem=0 GRES=:")
	f.Fuzz(func(t *testing.T, text string) {
		for _, h := range parseHoldings(text) {
			if wantCount(t, h.each.CPUs); !strings.Contains(text, "Nodes="+h.hostlist+" ") {
				t.Errorf("no line has the nodes %q", h.hostlist)
			}
		}
	})
}

func FuzzCutLabel(f *testing.F) {
	f.Add(uint8(3), "a: b")
	f.Add(uint8(12), "-1: c")
	f.Fuzz(func(t *testing.T, task uint8, text string) {
		gotTask, gotText, ok := cutLabel(fmt.Sprintf("%2d: %s", task, text), 12)
		if ok != (task < 12) || gotTask != int(task) || gotText != text {
			t.Errorf("got %d, %q, %v", gotTask, gotText, ok)
		}
		if task, _, ok := cutLabel(text, 12); ok && (task < 0 || task >= 12) {
			t.Errorf("%q is from task %d", text, task)
		}
	})
}

func TestGPUsOfOneType(t *testing.T) {
	const list = "gpu:a100:4(S:0-1),gpu:t4:2(S:0),ssd:1"
	for gpuType, want := range map[string]float64{"": 6, "a100": 4, "t4": 2, "h100": 0} {
		if got := parseGRES(onlyType(list, gpuType)).GPUs; got != want {
			t.Errorf("%q: got %v GPUs, want %v", gpuType, got, want)
		}
	}
	wantEqual(t, gresOption(parseGRES("gpu:2"), "a100"), "--gres=gpu:a100:2")
}

func TestAJobThatUsesOneThreadOfEachCore(t *testing.T) {
	for threads, want := range map[string]float64{"*": 16, "1": 8, "2": 16} {
		job := "   NumNodes=1 NumCPUs=16 NumTasks=1 CPUs/Task=8 ReqB:S:C:T=0:0:*:" + threads + "\n"
		if got := usableCPUs(16, job, record{"ThreadsPerCore": "2"}); got != want {
			t.Errorf("with %s threads a core, got %v CPUs, want %v", threads, got, want)
		}
	}
}

func TestTimeLeft(t *testing.T) {
	for text, want := range map[string]string{"0:59": "59s", "09:08": "9m8s", "3:04:05": "3h4m5s", "2-01:00:00": "49h0m0s"} {
		left, _ := parseTime(text)
		wantEqual(t, left.String(), want)
	}
	if _, ok := parseTime("UNLIMITED"); ok {
		t.Error("no limit was read as one")
	}
}
