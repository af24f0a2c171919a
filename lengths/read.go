package lengths

import (
	"context"
	"io"

	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/dataset"
	"github.com/lockstep/lockstep/lengths/internal/rows"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// Options say what to read. The zero value finds the column and takes the train split.
type Options struct {
	// Column holds each row's tokens or its length. Columns joined by "+" are added up.
	Column string
	// Split is the part to read of a directory that has several.
	Split string
	// GroupColumn holds the integers or strings that fill [Table.Groups].
	GroupColumn string
	// Sample, if set, asks for the tokens of some rows, in [Table.Sample].
	Sample *SampleOptions
	// Stdin is read for the path "-".
	Stdin io.Reader
	// Progress is told how many bytes of input are done, one call at a time.
	// The total is -1 when a pipe hides it.
	Progress func(done, total int64)
}

// Read returns the rows of the given files, directories and globs, in that order.
// An error names the file and the place of the first fault.
func Read(ctx context.Context, paths []string, opts Options) (*Table, error) {
	found, err := dataset.Resolve(paths, opts.Split)
	if err != nil {
		return nil, err
	}
	request := column.Request{Column: opts.Column, GroupColumn: opts.GroupColumn}
	var sample rows.SampleOptions
	if opts.Sample != nil {
		request.Tokens, sample = true, rows.SampleOptions(*opts.Sample)
	}
	j := rows.NewJob(found.Files, request, sample, opts.Progress)
	files := j.ReadAll(ctx, found.Files, func(f *rows.File) error {
		in, err := source.Open(f.Path, opts.Stdin, f.Metered)
		if err != nil {
			return err
		}
		defer in.Close()
		defer f.Finish(in.Stored)
		return sniff(f, in)(f, in)
	})
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return assemble(j, files, found.Warnings)
}
