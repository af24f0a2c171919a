package lengths

import (
	"encoding/binary"
	"errors"
	"io"
	"iter"
	"maps"
	"slices"

	"github.com/lockstep/lockstep/internal/hint"
)

// This reader takes only the buffers that it needs from each batch, and streams them.
// arrow-go's loads and decompresses every column, and allocates whatever size a damaged
// schema claims, which ends the process.

const (
	arrowFileMagic   = "ARROW1"
	arrowStreamMagic = "\xff\xff\xff\xff" // starts every message
)

// An arrowMessage is a schema, a dictionary or a record batch.
type arrowMessage struct {
	kind   byte
	header flatTable
	body   *io.SectionReader
	end    int64 // where the next message starts
}

// readArrow reads an Arrow IPC stream or file.
func readArrow(f *file, in *input) (err error) {
	defer guard(&err)
	open := openArrowStream
	if in.starts(arrowFileMagic) {
		open = openArrowFile
	}
	if err := in.spool(); err != nil {
		return err
	}
	schema, messages, err := open(in)
	if err != nil {
		return err
	}
	columns, err := arrowColumns(schema)
	if err != nil {
		return err
	}
	p, err := project(columns, f.Options)
	if err != nil {
		return err
	}
	return f.readBatches(p, arrowBatches(messages, columns, p))
}

// arrowBatches yields the record batches, each with the dictionaries in force for it.
func arrowBatches(messages iter.Seq2[*arrowMessage, error], columns []*arrowColumn, p *projection) iter.Seq2[batch, error] {
	encoded := map[int64]*arrowColumn{} // the columns to read, by the id of their dictionary
	for i, c := range columns {
		isTerm := func(t projectedTerm) bool { return t.tokensAt == i }
		if c.index != nil && (i == p.group || slices.ContainsFunc(p.terms, isTerm)) {
			encoded[c.dictionary] = c
		}
	}
	return func(yield func(batch, error) bool) {
		known := dictionaries{}
		for m, err := range messages {
			var one batch
			switch {
			case err != nil:
			case m.kind == messageRecordBatch:
				one, err = newArrowBatch(m, columns, known)
			case m.kind != messageDictionary || !hasDictionary(columns, m.header.int64(dictionaryID)):
				err = damaged("an Arrow message of type %d is out of place", m.kind)
			case encoded[m.header.int64(dictionaryID)] != nil:
				known, err = known.with(m, encoded[m.header.int64(dictionaryID)])
			}
			if !yield(one, err) || err != nil {
				return
			}
		}
	}
}

func hasDictionary(columns []*arrowColumn, id int64) bool {
	return slices.ContainsFunc(columns, func(c *arrowColumn) bool {
		return c.index != nil && c.dictionary == id || hasDictionary(c.children, id)
	})
}

// dictionaries holds the values of dictionary-encoded columns, by id.
type dictionaries map[int64][]cell

// with returns the dictionaries after a message. Workers may still be using the old ones.
func (d dictionaries) with(m *arrowMessage, c *arrowColumn) (dictionaries, error) {
	var cells []cell
	if m.header.byte(dictionaryIsDelta) != 0 {
		cells = d[c.dictionary]
	}
	header, _ := m.header.table(dictionaryData)
	values := *c
	values.index = nil
	err := newArrowArray(header, m.body).scan(&values, false, func(value *cell) error {
		cells = append(cells, cell{null: value.null, raw: slices.Clone(value.raw)})
		return nil
	})
	d = maps.Clone(d)
	d[c.dictionary] = cells
	return d, err
}

func newArrowBatch(m *arrowMessage, columns []*arrowColumn, known dictionaries) (batch, error) {
	rows := m.header.int64(batchLength)
	if rows != newArrowArray(m.header, m.body).length() || rows < 0 {
		return batch{}, damaged("a record batch and its first column differ in length")
	}
	if rows > maxRows {
		return batch{}, errTooManyRows
	}
	scan := func(column int, zeros bool, visit func(*cell) error) error {
		a := newArrowArray(m.header, m.body)
		for _, before := range columns[:column] {
			a.skip(before)
		}
		c := columns[column]
		if c.index == nil {
			return a.scan(c, zeros, visit)
		}
		return a.scanNumbers(*c.index, func(index *cell) error {
			if index.null {
				return visit(index)
			}
			return visit(&known[c.dictionary][c.index.unsigned(index.raw)])
		})
	}
	return batch{rows: int(rows), bytes: m.body.Size(), scan: scan}, nil
}

// openArrowStream reads a schema, which messages follow up to an end mark.
func openArrowStream(in *input) (flatTable, iter.Seq2[*arrowMessage, error], error) {
	first, err := readArrowMessage(in, 0)
	if err != nil {
		return flatTable{}, nil, err
	}
	if first.kind != messageSchema {
		return flatTable{}, nil, damaged("the Arrow stream starts with no schema")
	}
	return first.header, func(yield func(*arrowMessage, error) bool) {
		m, err := readArrowMessage(in, first.end)
		for ; err == nil && m.kind != messageEnd; m, err = readArrowMessage(in, m.end) {
			if !yield(m, nil) {
				return
			}
		}
		if err == nil && m.end < in.size {
			err = hint.With(errors.New("the file goes on after its Arrow stream"), "give each stream a file of its own")
		}
		if err != nil {
			yield(nil, err)
		}
	}, nil
}

// openArrowFile reads a footer, which has the schema and says where the messages are.
func openArrowFile(in *input) (flatTable, iter.Seq2[*arrowMessage, error], error) {
	const tailSize = int64(4 + len(arrowFileMagic))
	tail, err := in.readAt(max(0, in.size-tailSize), tailSize)
	if err != nil || string(tail[4:]) != arrowFileMagic {
		return flatTable{}, nil, errCut
	}
	size := int64(binary.LittleEndian.Uint32(tail))
	data, err := in.readAt(in.size-tailSize-size, size)
	if err != nil {
		return flatTable{}, nil, err
	}
	footer := flatRoot(data)
	schema, _ := footer.table(footerSchema)
	return schema, func(yield func(*arrowMessage, error) bool) {
		const entrySize = 24 // an offset and two sizes
		entries := slices.Concat(footer.structs(footerDictionaries, entrySize), footer.structs(footerBatches, entrySize))
		for entry := range slices.Chunk(entries, entrySize) {
			if m, err := readArrowMessage(in, int64At(entry, 0)); !yield(m, err) || err != nil {
				return
			}
		}
	}, nil
}

// readArrowMessage reads the magic, the size of the metadata, and the metadata, which
// gives the size of the body after it.
func readArrowMessage(in *input, offset int64) (_ *arrowMessage, err error) {
	defer guard(&err)
	prefix, err := in.readAt(offset, 8)
	if err != nil {
		return nil, err
	}
	if string(prefix[:4]) != arrowStreamMagic {
		return nil, damaged("no Arrow message starts at byte %d", offset)
	}
	size := int64(binary.LittleEndian.Uint32(prefix[4:]))
	if size == 0 {
		return &arrowMessage{kind: messageEnd, end: offset + 8}, nil
	}
	data, err := in.readAt(offset+8, size)
	if err != nil {
		return nil, err
	}
	message := flatRoot(data)
	header, ok := message.table(messageHeader)
	kind, start, bodySize := message.byte(messageKind), offset+8+size, message.int64(messageBodySize)
	if !ok || kind == messageEnd || bodySize < 0 {
		return nil, damaged("the Arrow message at byte %d does not decode", offset)
	}
	if bodySize > in.size-start {
		return nil, errCut
	}
	return &arrowMessage{kind, header, io.NewSectionReader(in.disk, start, bodySize), start + bodySize}, nil
}
