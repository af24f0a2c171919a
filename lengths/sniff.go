package lengths

import (
	"bytes"
	"errors"
	"unicode"

	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/lengths/internal/arrow"
	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/csv"
	"github.com/lockstep/lockstep/lengths/internal/dataset"
	"github.com/lockstep/lockstep/lengths/internal/json"
	"github.com/lockstep/lockstep/lengths/internal/megatron"
	"github.com/lockstep/lockstep/lengths/internal/npy"
	"github.com/lockstep/lockstep/lengths/internal/numbers"
	"github.com/lockstep/lockstep/lengths/internal/parquet"
	"github.com/lockstep/lockstep/lengths/internal/rows"
	"github.com/lockstep/lockstep/lengths/internal/source"
)

// A reader turns an input of one format into a file's blocks.
type reader func(*rows.File, *source.Input) error

// sniff picks the reader from an input's first bytes. The name only breaks ties.
func sniff(f *rows.File, in *source.Input) reader {
	switch {
	case in.Starts(parquet.Magic), in.Starts(parquet.EncryptedMagic):
		return parquet.Read
	case in.Starts(arrow.FileMagic), in.Starts(arrow.StreamMagic):
		return arrow.Read
	case in.Starts(npy.Magic):
		return npy.Read
	case in.Starts(megatron.Magic):
		return megatron.Read
	case in.Starts("version https://git-lfs"):
		return refuse("this is a Git LFS pointer, not the data", "run git lfs pull")
	case in.Starts("\xfd7zXZ\x00"):
		return refuse("xz compression is not supported", "decompress it on the way, as in <(xzcat FILE)")
	case in.Starts("\x04\x22\x4d\x18"):
		return refuse("lz4 compression is not supported", "decompress it on the way, as in <(lz4cat FILE)")
	case in.Starts("PK\x03\x04"):
		return refuse("this is a zip archive, such as .zip, .npz, .pt or .xlsx",
			"unpack it, or save the lengths with numpy.save or as CSV")
	}

	in.DecodeText()
	return sniffText(in, dataset.Extension(f.Path), f.Column != "")
}

func sniffText(in *source.Input, ext string, named bool) reader {
	first, rest := source.FirstLine(in.Head)
	_, isJSON := json.Parse(first)
	isTable := ext == ".csv" || ext == ".tsv"
	switch {
	case isBinary(first):
		return refuse("the format is not known",
			"give JSON Lines, JSON, CSV, Parquet, Arrow, .npy, a Megatron .idx, or one length a line; "+
				"save text as UTF-8")
	case len(first) == 0:
		return numbers.Read
	case isTable && named:
		return csv.Read
	case isTable && (string(first) == "0" || string(first) == ",0"):
		return refuse("the first line, 0, may be a length or the name that pandas gives a column",
			"set {Column} to 0 if it is a name, or end the file's name in .txt if it is a length")
	case column.IsNumber(first):
		return numbers.Read
	case first[0] == '{', first[0] != '[' && dataset.Formats[ext] == "JSON":
		return json.ReadLines
	case first[0] != '[', isTable && bytes.ContainsFunc(first, unicode.IsLetter):
		return csv.Read
	case isJSON && len(bytes.TrimLeft(rest, source.Blanks)) > 0,
		rest == nil && !in.Whole && ext == ".jsonl" && !bytes.ContainsRune(first, '{'):
		return json.ReadLines // a list of tokens on each line
	case ext == ".jsonl" && isJSON && !bytes.ContainsAny(first[1:], "[{\""):
		return refuse("its only line may be one row's tokens, or the lengths of all rows",
			`end the file's name in .json if they are lengths, or write {"input_ids": [...]}`)
	}
	return json.ReadArray
}

func refuse(cause, fix string) reader {
	return func(*rows.File, *source.Input) error { return hint.With(errors.New(cause), fix) }
}

func isBinary(line []byte) bool {
	return bytes.ContainsFunc(line[:min(len(line), 64)], func(r rune) bool { return r < '\t' })
}
