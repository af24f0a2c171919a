package ray

import (
	"archive/zip"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
)

func wantError(t *testing.T, err error, message, fix string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), message) || !strings.Contains(hint.Of(err), fix) {
		t.Errorf("got error %v with hint %q, want %q with %q", err, hint.Of(err), message, fix)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func needLinux(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it ships the test binary")
	}
}

func TestAddress(t *testing.T) {
	f := newFake(t)
	_, err := connect(t.Context(), "", "")
	wantError(t, err, "no address", "RAY_ADDRESS")
	for _, address := range []string{"auto", "head:6379", "203.0.113.201:6379", "ray://head:10001", "http://"} {
		_, err := findAddress(address)
		wantError(t, err, fmt.Sprintf("%q is not the URL of a Ray dashboard", address), "8265")
	}
	_, err = connect(t.Context(), f.URL+"/elsewhere", "")
	wantError(t, err, "404 Not Found", "RAY_ADDRESS")

	t.Setenv("RAY_ADDRESS", f.URL+"/")
	_, err = connect(t.Context(), "", "")
	must(t, err)
	t.Setenv("RAY_ADDRESS", "auto")
	t.Setenv("RAY_API_SERVER_ADDRESS", f.URL)
	_, err = connect(t.Context(), "", "")
	must(t, err)

	f.Close()
	_, err = connect(t.Context(), strings.Replace(f.URL, "//", "//me:secret@", 1), "")
	wantError(t, err, "no answer from the Ray dashboard at http://me:xxxxx@", "RAY_ADDRESS")
}

func TestToken(t *testing.T) {
	f := newFake(t)
	accepts := func(demanded, given string) {
		t.Helper()
		f.with(func() { f.token = demanded })
		_, err := connect(t.Context(), f.URL, given)
		must(t, err)
	}
	accepts("", "needless")
	accepts("given", "given")
	_, err := connect(t.Context(), f.URL, "")
	wantError(t, err, "needs a token", "RAY_AUTH_TOKEN")
	_, err = connect(t.Context(), f.URL, "wrong")
	wantError(t, err, "refused the token", "RAY_AUTH_TOKEN")

	// Each source outranks the one before.
	directory := filepath.Join(os.Getenv("HOME"), ".ray")
	must(t, os.Mkdir(directory, 0o700))
	must(t, os.WriteFile(filepath.Join(directory, "auth_token"), []byte("home\n"), 0o600))
	accepts("home", "")
	t.Setenv("RAY_AUTH_TOKEN_PATH", filepath.Join(directory, "other"))
	_, err = connect(t.Context(), f.URL, "")
	wantError(t, err, "other: no such file", "RAY_AUTH_TOKEN")
	must(t, os.WriteFile(filepath.Join(directory, "other"), []byte("named"), 0o600))
	accepts("named", "")
	t.Setenv("RAY_AUTH_TOKEN", "variable")
	accepts("variable", "")
	accepts("given", "given")
}

func TestNodes(t *testing.T) {
	got, err := (&Engine{Address: newFake(t).URL}).Nodes(t.Context())
	must(t, err)
	cpus := func(n float64) cluster.Resources { return cluster.Resources{CPUs: n} }
	want := []cluster.Node{
		{Name: "zenith", Boot: "dddddddd04", Address: "127.0.0.1", Head: true, Total: cpus(4), Free: cpus(4)},
		{Name: "203.0.113.203", Boot: "cccccccc03", Address: "203.0.113.203", Total: cpus(2), Free: cpus(2)}, // too new for the summary
		{
			Name: "twin-aaaaaaaa", Boot: "aaaaaaaa01", Address: "203.0.113.202",
			Total: cluster.Resources{CPUs: 8, GPUs: 2, Custom: map[string]float64{"fast_disk": 1}},
			Free:  cluster.Resources{CPUs: 3, GPUs: 1.7, Custom: map[string]float64{"fast_disk": 0}},
		},
		{Name: "twin-bbbbbbbb", Boot: "bbbbbbbb02", Address: "203.0.113.202", Total: cpus(1), Free: cpus(1)},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestOutlook(t *testing.T) {
	const plain = `"node52B577E67806Bc2A67Bfbae5978B9B7A7Fdc550C12D1B9252F5F4Af3"`
	for _, c := range []struct {
		typeName, activeType, deadGPUs string
		want                           cluster.Outlook
	}{
		{`""`, plain, "0", cluster.Outlook{}},
		{`""`, plain, "8", cluster.Outlook{AbsentGPUs: true}},
		{`"headgroup"`, plain, "0", cluster.Outlook{Autoscales: true}},
		{`""`, `"nodeHead"`, "0", cluster.Outlook{Autoscales: true}},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprintf(w, `{"version": "4", "ray_version": "2.61.0", "data": {"summary": [{"raylet": {"nodeTypeName": %s}}],
				"clusterStatus": {"autoscalerReport": {"activeNodes": {%s: 1}}},
				"result": {"result": [{"resources_total": {"GPU": %s}}]}}}`, c.typeName, c.activeType, c.deadGPUs)
		}))
		if got, err := (&Engine{Address: server.URL}).Outlook(t.Context()); err != nil || got != c.want {
			t.Errorf("%+v: got %+v, %v", c, got, err)
		}
		server.Close()
	}
}

func TestShipUploadsEachBinaryOnce(t *testing.T) {
	needLinux(t)
	f := newFake(t)
	d, err := connect(t.Context(), f.URL, "")
	must(t, err)
	ship := func(path string, uploads int) string {
		t.Helper()
		uri, err := d.ship(t.Context(), path)
		must(t, err)
		f.with(func() {
			if f.uploads != uploads {
				t.Errorf("%d uploads after shipping %s, want %d", f.uploads, path, uploads)
			}
		})
		return uri
	}
	program, err := os.ReadFile("/bin/sh")
	must(t, err)
	twin := filepath.Join(t.TempDir(), "twin")
	must(t, os.WriteFile(twin, program, 0o600))
	ship("/bin/sh", 1)
	uri := ship(twin, 1)
	must(t, os.WriteFile(twin, append(program, 0), 0o600))
	ship(twin, 2)

	archive, err := zip.OpenReader(filepath.Join(f.directory, strings.TrimPrefix(uri, "gcs://")))
	must(t, err)
	defer archive.Close()
	info, err := fs.Stat(archive, "lockstep")
	must(t, err)
	if info.Mode() != 0o755 || info.Size() != int64(len(program)) {
		t.Errorf("the package has %v, want an executable of %d bytes", info, len(program))
	}
	_, err = fs.Stat(archive, "lockstep_shim/__main__.py")
	must(t, err)

	must(t, os.WriteFile(twin, []byte("\xcf\xfa\xed\xfe as a program for macOS begins"), 0o600))
	_, err = d.ship(t.Context(), twin)
	wantError(t, err, "twin is not a Linux program", "Binary")
}

func TestCancelStopsAJobThatHasNotStarted(t *testing.T) {
	needLinux(t)
	f := newFake(t)
	f.deaf = 2
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		for submitted := false; !submitted && sleep(ctx, time.Millisecond) == nil; {
			f.with(func() { submitted = f.job.Status != "" })
		}
		cancel()
	}()
	_, err := (&Engine{Address: f.URL, Binary: "/bin/sh"}).Allocate(ctx, cluster.Claim{})
	f.with(func() {
		if !errors.Is(err, context.Canceled) || f.job.Status != "STOPPED" {
			t.Errorf("got %v, and the job is %s", err, f.job.Status)
		}
	})
}

func TestDetachReportsADriverThatNeverRan(t *testing.T) {
	needLinux(t)
	f := newFake(t)
	f.with(func() { f.job = record{Status: "FAILED", Message: "runtime_env setup failed"} })
	engine := &Engine{Address: f.URL, Binary: "/bin/sh", Folder: t.TempDir()}
	_, err := engine.Detach(t.Context(), Driver{})
	wantError(t, err, "runtime_env setup failed", "ray job logs")

	f.with(func() { f.job.ExitCode = 3 }) // so it ran, and attach has its output
	_, err = engine.Detach(t.Context(), Driver{})
	must(t, err)
}

func TestAllocateFails(t *testing.T) {
	needLinux(t)
	f := newFake(t)
	f.job = record{Status: "FAILED", Message: "Job entrypoint command failed:\nsh: python3: not found\n"}
	e := &Engine{Address: f.URL, Binary: "/bin/sh"}
	_, err := e.Allocate(t.Context(), cluster.Claim{})
	wantError(t, err, "failed: sh: python3: not found", "ray job logs lockstep-")
	_, err = e.Allocate(t.Context(), cluster.Claim{Bundles: []cluster.Bundle{{Node: "twin"}}})
	wantError(t, err, `no live node "twin"`, "lockstep nodes")
}

func FuzzParseUsage(f *testing.F) {
	f.Add("0B/1.2GiB memory", uint16(15), uint16(20))
	f.Add("1e-05/2.0 a b (9.0 used of -1 reserved in placement groups)\n1/1 GPU", uint16(0), uint16(1))
	f.Fuzz(func(t *testing.T, noise string, outside, reserved uint16) {
		line := fmt.Sprintf("\n%d.5/99999.0 GPU (0.5 used of %d.0 reserved in placement groups)", outside, reserved)
		taken := parseUsage(noise + line)
		if want := float64(outside) + float64(reserved); taken["GPU"] != want {
			t.Errorf("%v GPUs are taken, want %v", taken["GPU"], want)
		}
		for name, amount := range taken {
			if !(amount >= 0) || math.IsInf(amount, 0) {
				t.Errorf("%v of %q are taken", amount, name)
			}
		}
	})
}
