package launch

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/label"
)

// makeLogDirectory makes a directory in dir that no other run has, even one with the same id.
func makeLogDirectory(dir, id string) (directory string, err error) {
	if dir == "" {
		return "", nil
	}
	if dir, err = filepath.Abs(dir); err == nil {
		err = os.MkdirAll(dir, 0o777)
	}
	for run := 0; err == nil; run++ {
		directory = filepath.Join(dir, fmt.Sprintf("%s_%d", fileName(id), run))
		if err = os.Mkdir(directory, 0o777); err == nil {
			return directory, nil
		} else if errors.Is(err, fs.ErrExist) {
			err = nil
		}
	}
	return "", hint.With(fmt.Errorf("cannot keep logs: %w", err), "give {LogDir} a directory that you can write to")
}

// logDirectory is laid out as torchrun's is.
func (l *launcher) logDirectory(w *world, p place) string {
	return filepath.Join(l.logs, fmt.Sprintf("attempt_%d", w.attempt), strconv.Itoa(p.global))
}

func fileName(text string) string { return strings.ReplaceAll(text, "/", "_") }

// A logFile warns of its first failure and then discards, since a full disk must not end training.
type logFile struct {
	file    *os.File
	console *label.Console
	broken  bool
}

func openLog(directory, name string, console *label.Console) *logFile {
	log := &logFile{console: console}
	err := os.MkdirAll(directory, 0o777)
	if err == nil {
		log.file, err = os.Create(filepath.Join(directory, name))
	}
	log.check(err)
	return log
}

func (l *logFile) check(err error) {
	if err != nil && !l.broken {
		l.broken = true
		l.console.Printf("warning: a log is incomplete: %v", err)
	}
}

func (l *logFile) Write(p []byte) (int, error) {
	if !l.broken {
		_, err := l.file.Write(p)
		l.check(err)
	}
	return len(p), nil
}

func (l *logFile) Close() error {
	l.check(l.file.Close())
	return nil
}
