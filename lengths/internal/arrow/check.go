package arrow

import (
	"bytes"
	"encoding/binary"
	"math"

	"github.com/lockstep/lockstep/lengths/internal/fault"

	flatbuffers "github.com/google/flatbuffers/go"
)

// arrow-go allocates as many fields, keys and buffers as the metadata claims, and follows fields
// to any depth, so one damaged byte can end the process. These checks come before it.

// Where fields are in their FlatBuffers tables, from Arrow's Message.fbs, File.fbs and Schema.fbs.
const (
	messageKind, messageHeader, messageKeys         = 6, 8, 12
	footerSchema, footerDictionaries, footerBatches = 6, 8, 10
	schemaFields, schemaKeys                        = 6, 8
	fieldType, fieldDictionary                      = 8, 12
	fieldChildren, fieldKeys                        = 14, 16
	dictionaryID, dictionaryBatch                   = 4, 6
	batchViewBuffers                                = 12
)

const (
	kindSchema, kindDictionary     = 1, 2
	typeBinaryView, typeStringView = 23, 24
)

// views counts the fields of views in a schema, by the dictionary that holds them. A batch must
// say how many buffers each has.
type views map[int64]int

const noDictionary = math.MinInt64

var errMetadata = fault.Damaged("its Arrow metadata does not decode")

// cutMetadata cuts a message's checked metadata off the start of data. It is empty where a stream ends.
func cutMetadata(data []byte, v views) (metadata, rest []byte, err error) {
	if len(data) < 8 {
		return nil, nil, fault.ErrCut
	}
	end := 8 + int(binary.LittleEndian.Uint32(data[4:]))
	switch {
	case !bytes.HasPrefix(data, []byte(StreamMagic)):
		return nil, nil, errMetadata
	case end > len(data):
		return nil, nil, fault.ErrCut
	case end > 8 && !newChecker(data[8:end:end], v).message():
		return nil, nil, errMetadata
	}
	return data[8:end:end], data[end:], nil
}

// checkFooter checks a file's footer, which is followed by its size and the magic, and the
// messages that it lists.
func checkFooter(data []byte) error {
	end := len(data) - 4 - len(FileMagic)
	if end < 0 || !bytes.HasSuffix(data, []byte(FileMagic)) {
		return fault.ErrCut
	}
	start := end - int(binary.LittleEndian.Uint32(data[end:]))
	if start < 0 {
		return errMetadata
	}
	c := newChecker(data[start:end:end], views{})
	c.schema(c.table(c.root, footerSchema))
	for _, slot := range []flatbuffers.VOffsetT{footerDictionaries, footerBatches} {
		for _, entry := range c.vector(c.root, slot, 24) { // an offset and two sizes
			if _, _, err := cutMetadata(data[min(c.root.GetUint64(entry), uint64(len(data))):], c.views); err != nil {
				return err
			}
		}
	}
	if c.room < 0 {
		return errMetadata
	}
	return nil
}

// A checker takes what a FlatBuffer claims out of the room that it has.
type checker struct {
	root  flatbuffers.Table
	views views
	room  int // in bytes; negative once the claims are too large
}

func newChecker(data []byte, v views) *checker {
	return &checker{flatbuffers.Table{Bytes: data, Pos: flatbuffers.GetUOffsetT(data)}, v, len(data)}
}

func (c *checker) message() bool {
	c.vector(c.root, messageKeys, 4)
	header := c.table(c.root, messageHeader)
	switch c.root.GetByteSlot(messageKind, 0) {
	case kindSchema:
		c.schema(header)
	case kindDictionary:
		c.batch(c.table(header, dictionaryBatch), header.GetInt64Slot(dictionaryID, 0))
	default:
		c.batch(header, noDictionary)
	}
	return c.room >= 0
}

func (c *checker) batch(t flatbuffers.Table, dictionary int64) {
	counts := c.vector(t, batchViewBuffers, 8)
	for _, count := range counts {
		c.room -= int(min(t.GetUint64(count), 1<<31))
	}
	if len(counts) < c.views[dictionary] {
		c.room = -1
	}
}

func (c *checker) schema(t flatbuffers.Table) {
	c.vector(t, schemaKeys, 4)
	c.fields(t, schemaFields, noDictionary, 0)
}

func (c *checker) fields(parent flatbuffers.Table, slot flatbuffers.VOffsetT, dictionary int64, depth int) {
	if depth > fault.MaxNesting {
		c.room = -1
	}
	for _, pointer := range c.vector(parent, slot, 4) {
		field := flatbuffers.Table{Bytes: parent.Bytes, Pos: parent.Indirect(pointer)}
		c.vector(field, fieldKeys, 4)
		holder := dictionary
		if field.Offset(fieldDictionary) != 0 {
			encoding := c.table(field, fieldDictionary)
			holder = encoding.GetInt64Slot(dictionaryID, 0)
		}
		if kind := field.GetByteSlot(fieldType, 0); kind == typeBinaryView || kind == typeStringView {
			c.views[holder]++
		}
		c.fields(field, fieldChildren, holder, depth+1)
	}
}

// table returns a table that must be there.
func (c *checker) table(t flatbuffers.Table, slot flatbuffers.VOffsetT) flatbuffers.Table {
	offset := flatbuffers.UOffsetT(t.Offset(slot))
	if offset == 0 {
		c.room = -1
	}
	return flatbuffers.Table{Bytes: t.Bytes, Pos: t.Indirect(t.Pos + offset)}
}

// vector returns where the items of a vector are, if there is room for them.
func (c *checker) vector(t flatbuffers.Table, slot flatbuffers.VOffsetT, size int) (items []flatbuffers.UOffsetT) {
	if offset := flatbuffers.UOffsetT(t.Offset(slot)); offset != 0 {
		c.room -= size * t.VectorLen(offset)
		for i := 0; c.room >= 0 && i < t.VectorLen(offset); i++ {
			items = append(items, t.Vector(offset)+flatbuffers.UOffsetT(i*size))
		}
	}
	return items
}
