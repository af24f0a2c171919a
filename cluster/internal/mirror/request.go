package mirror

import (
	"archive/tar"
	"bufio"
	"context"
	"encoding/gob"
	"errors"
	"io"
	"sync"
)

// A payload writes what follows the order, given every file that some node was asked about.
type payload func(ctx context.Context, w io.Writer, files set) error

// ask takes every node through a step and records its answer. That is one request, and one
// more for each lost node. An error is the source's own, and ends the copy.
func (s *sender) ask(ctx context.Context, st step, nodes []*node, p payload) error {
	for len(nodes) > 0 {
		answers, err := s.request(ctx, st, nodes, p)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		} else if err != nil {
			return err
		}
		for i, a := range answers {
			nodes[i].answer = a
		}
		nodes = nodes[len(answers):]
	}
	return nil
}

func (s *sender) request(ctx context.Context, st step, nodes []*node, p payload) ([]answer, error) {
	o := order{CopyID: s.id, Manifest: s.source.manifest}
	var route []Target
	for _, n := range nodes {
		route, o.Files = append(route, n.Target), append(o.Files, n.files)
	}
	body, answered := call(ctx, s.client, st, s.dst, route)
	unanswered, stop := context.WithCancel(ctx)
	defer stop()
	var answers []answer
	var waiting sync.WaitGroup
	waiting.Go(func() {
		answers = <-answered
		stop()
	})
	err := o.write(unanswered, io.MultiWriter(body, counter(func(n int64) { s.sent += n })), p)
	body.CloseWithError(err)
	if errors.Is(err, io.ErrClosedPipe) || errors.Is(err, context.Canceled) {
		err = nil // The route wants no more, and its answers say why.
	}
	waiting.Wait()
	return answers, err
}

func (o order) write(ctx context.Context, w io.Writer, p payload) error {
	if err := gob.NewEncoder(w).Encode(o); err != nil || p == nil {
		return err
	}
	var files set
	for _, some := range o.Files {
		files.addAll(some)
	}
	return p(ctx, w, files)
}

// writeChecksums is the payload of [visit.compare].
func (s *sender) writeChecksums(ctx context.Context, w io.Writer, files set) error {
	meter := s.meter("comparing", files)
	sums, err := s.source.manifest.checksums(files, func(i int) ([]byte, error) {
		return s.source.read(ctx, i, meter)
	})
	if err != nil {
		return err
	}
	return gob.NewEncoder(w).Encode(sums)
}

// writeArchive is the payload of [visit.deliver]. A checksum is written only if its file held
// still, and no node publishes a file without one.
func (s *sender) writeArchive(ctx context.Context, w io.Writer, files set) error {
	buffered := bufio.NewWriterSize(w, blockSize/2) // Small files share a write; whole blocks pass by.
	archive := tar.NewWriter(buffered)
	content := io.MultiWriter(archive, s.meter("sending", files))
	for i, e := range s.source.manifest {
		if !files.has(i) {
			continue
		}
		if err := archive.WriteHeader(&tar.Header{Name: memberName(i), Size: e.Size + checksumSize}); err != nil {
			return err
		}
		sum, err := s.source.read(ctx, i, content)
		if err != nil {
			return err
		}
		if _, err := archive.Write(sum); err != nil {
			return err
		}
	}
	if err := archive.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

// meter returns a writer that reports what it is given as progress through the files.
func (s *sender) meter(activity string, files set) io.Writer {
	if s.progress == nil {
		return io.Discard
	}
	_, total := s.source.manifest.measure(files)
	var mu sync.Mutex
	var done int64
	return counter(func(n int64) {
		mu.Lock()
		defer mu.Unlock()
		done += n
		s.progress(activity, done, total)
	})
}

// A counter is a writer that keeps only the lengths.
type counter func(n int64)

func (c counter) Write(p []byte) (int, error) {
	c(int64(len(p)))
	return len(p), nil
}
