package mirror

import (
	"archive/tar"
	"bytes"
	"encoding/gob"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zeebo/xxh3"
)

// FuzzNode hands a node an entry of any kind, then a file, then any bytes as the archive. It
// must answer, change nothing outside the destination, and publish only checksummed content.
func FuzzNode(f *testing.F) {
	const content = "content"
	var valid bytes.Buffer
	archive, sum := tar.NewWriter(&valid), xxh3.HashString128(content).Bytes()
	must(f, archive.WriteHeader(&tar.Header{Name: memberName(2), Size: int64(len(content) + len(sum))}))
	_, err := archive.Write(append([]byte(content), sum[:]...))
	must(f, err)

	for _, mode := range []fs.FileMode{fs.ModeDir | 0o700, fs.ModeSymlink, 0o600, fs.ModeDevice} {
		for _, paths := range [][2]string{
			{"a", "a/file"}, {"a", "a"}, {"a", "../file"}, {"..", "../file"}, {"a", "/file"},
			{"a", "exit/file"}, {"exit", "exit/file"}, {"a", "exit"}, {".", "file"}, {"a", "a/../../file"},
		} {
			f.Add(paths[0], uint32(mode), "..", paths[1], valid.Bytes())
		}
	}
	f.Add("a", uint32(fs.ModeDir), "", "file", valid.Bytes()[:515])
	f.Add("a", uint32(fs.ModeDir), "", "file", bytes.Replace(valid.Bytes(), []byte(content), []byte("corrupt"), 1))

	f.Fuzz(func(t *testing.T, first string, mode uint32, link, second string, payload []byte) {
		// Even a node that obeyed these paths would stay inside the sandbox.
		if strings.Count(first+link+second, "..") > 4 {
			t.Skip()
		}
		sandbox := tempDir(t)
		confine := func(path string) string {
			if filepath.IsAbs(path) {
				return sandbox + "/1/2/3/4" + path
			}
			return path
		}
		dst := sandbox + "/1/2/3/4/5/copy"
		write(t, filepath.Dir(dst)+"/file", len(content), 0)
		must(t, os.Mkdir(dst, 0o755))
		must(t, os.Symlink("..", dst+"/exit"))
		outside := func() []string {
			return slices.DeleteFunc(describe(t, sandbox), func(line string) bool {
				return strings.Contains(line, `/5/copy/`) || strings.Contains(line, `/5/copy"`)
			})
		}
		before := outside()

		var body bytes.Buffer
		must(t, gob.NewEncoder(&body).Encode(order{Files: []set{{1 << 2}}, Manifest: manifest{
			{Path: top, Mode: fs.ModeDir | 0o755},
			{Path: confine(first), Mode: fs.FileMode(mode) | 0o500, Link: confine(link)},
			{Path: confine(second), Mode: 0o644, Size: int64(len(content))},
		}}))
		body.Write(payload)
		var answers []answer
		for _, s := range []step{survey, compare, deliver} {
			request := httptest.NewRequest(http.MethodPost, "/mirror/"+string(s)+"?dst="+url.QueryEscape(dst), bytes.NewReader(body.Bytes()))
			request.Header.Set(routeHeader, "[]")
			response := httptest.NewRecorder()
			Handler(nil).ServeHTTP(response, request)
			answers = nil
			must(t, gob.NewDecoder(response.Body).Decode(&answers))
		}

		if after := outside(); !slices.Equal(before, after) {
			t.Fatalf("outside the destination,\n%q\nbecame\n%q", before, after)
		}
		must(t, filepath.WalkDir(dst, func(path string, e fs.DirEntry, err error) error {
			if err != nil || !e.Type().IsRegular() {
				return err
			}
			got, err := os.ReadFile(path)
			if sum := xxh3.Hash128(got).Bytes(); path != filepath.Join(dst, second) || !bytes.Contains(payload, sum[:]) {
				t.Errorf("%s was published with %q", path, got)
			}
			return err
		}))
		if answers[0].Failure == "" {
			_, err := os.Lstat(filepath.Join(dst, second))
			must(t, err)
		}
	})
}
