package rows

import (
	"os"
	"sync"

	"github.com/lockstep/lockstep/lengths/internal/source"
)

// A meter adds up the progress of all files. A nil meter reports to nobody.
type meter struct {
	mu          sync.Mutex
	done, total int64
	report      func(done, total int64)
}

func newMeter(paths []string, report func(done, total int64)) *meter {
	if report == nil {
		return nil
	}
	m := &meter{report: report}
	for _, path := range paths {
		info, err := os.Stat(path)
		if path == source.StdinPath || err != nil || !info.Mode().IsRegular() {
			m.total = -1
			break
		}
		m.total += info.Size()
	}
	return m
}

func (m *meter) advance(bytes int64) {
	if m == nil || bytes == 0 {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.done += bytes
	if m.total >= 0 {
		m.done = min(m.done, m.total) // a file may grow while it is read
	}
	m.report(m.done, m.total)
}
