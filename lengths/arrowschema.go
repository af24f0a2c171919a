package lengths

import (
	"encoding/binary"

	flatbuffers "github.com/google/flatbuffers/go"
)

// A slot numbers a field of a FlatBuffers table.
type slot int

// The slots that are read, from Arrow's Message.fbs, File.fbs and Schema.fbs.
const (
	messageKind, messageHeader, messageBodySize        slot = 1, 2, 3
	footerSchema, footerDictionaries, footerBatches    slot = 1, 2, 3
	schemaEndianness, schemaFields                     slot = 0, 1
	fieldName, fieldKind, fieldType                    slot = 0, 2, 3
	fieldDictionary, fieldChildren                     slot = 4, 5
	encodingID, encodingIndexType                      slot = 0, 1
	intWidth, intSigned                                slot = 0, 1
	floatPrecision, fixedListSize, unionMode           slot = 0, 0, 0
	dictionaryID, dictionaryData, dictionaryIsDelta    slot = 0, 1, 2
	batchLength, batchNodes, batchBuffers              slot = 0, 1, 2
	batchCompression, batchVariadics, compressionCodec slot = 3, 4, 0
)

// Kinds of message.
const (
	messageEnd = iota
	messageSchema
	messageDictionary
	messageRecordBatch
)

// Kinds of type.
const (
	typeNull, typeInt, typeFloat, typeBinary, typeString, typeBool = 1, 2, 3, 4, 5, 6
	typeList, typeStruct, typeUnion, typeFixedList, typeMap        = 12, 13, 14, 16, 17
	typeLargeBinary, typeLargeString, typeLargeList, typeRunEnd    = 19, 20, 21, 22
	typeBinaryView, typeStringView, typeListView, typeLargeView    = 23, 24, 25, 26
)

// An arrowColumn is a field of the schema, at any depth.
type arrowColumn struct {
	field
	kind       byte
	buffers    int // of its own in each batch, besides the variable number that views have
	children   []*arrowColumn
	listSize   int    // of a fixed-size list
	index      *dtype // set if the values are in a dictionary
	dictionary int64  // its id
}

func arrowColumns(schema flatTable) ([]*arrowColumn, error) {
	if schema.byte(schemaEndianness) != 0 {
		return nil, unsupported("big-endian Arrow")
	}
	// Tables can point at each other, so damage could make the tree endless.
	budget := len(schema.Bytes) / 8
	var describeAll func(parent flatTable, fields slot, depth int) []*arrowColumn
	describeAll = func(parent flatTable, fields slot, depth int) (columns []*arrowColumn) {
		for _, t := range parent.tables(fields) {
			if budget--; budget < 0 || depth > maxNesting {
				panic("its Arrow schema has no end")
			}
			columns = append(columns, describeArrow(t, describeAll(t, fieldChildren, depth+1)))
		}
		return columns
	}
	return describeAll(schema, schemaFields, 0), nil
}

func describeArrow(t flatTable, children []*arrowColumn) *arrowColumn {
	c := &arrowColumn{kind: t.byte(fieldKind), buffers: 2, children: children}
	c.name, c.content = string(t.structs(fieldName, 1)), aOtherType
	details, _ := t.table(fieldType)
	switch c.kind {
	case typeNull:
		c.content, c.buffers = aNull, 0
	case typeInt:
		c.content, c.dtype = aNumber, arrowInteger(details)
	case typeFloat:
		if precision := details.byte(floatPrecision); precision == 1 || precision == 2 {
			c.content, c.dtype = aNumber, dtype{kind: 'f', size: 2 << precision}
		}
	case typeBool:
		c.content, c.dtype = aBoolean, dtype{kind: 'b'}
	case typeBinary, typeString, typeLargeBinary, typeLargeString:
		c.content, c.buffers = aText, 3
	case typeBinaryView, typeStringView:
		c.content = aText
	case typeFixedList:
		c.listSize, c.buffers = int(details.int32(fixedListSize)), 1
		fallthrough
	case typeList, typeLargeList:
		c.content, c.dtype = listOf(children[0].content), children[0].dtype
	case typeStruct:
		c.content, c.buffers = aRecord, 1
	case typeMap:
		c.content = aRecord
	case typeUnion:
		c.buffers = 1 + int(details.byte(unionMode))
	case typeRunEnd:
		c.buffers = 0
	case typeListView, typeLargeView:
		c.buffers = 3
	}
	if encoding, ok := t.table(fieldDictionary); ok {
		c.dictionary, c.index = encoding.int64(encodingID), &dtype{kind: 'i', size: 4}
		if index, ok := encoding.table(encodingIndexType); ok {
			*c.index = arrowInteger(index)
		}
		if c.content == aList {
			c.content = aOtherType
		}
	}
	return c
}

func arrowInteger(t flatTable) dtype {
	d := dtype{kind: 'u', size: int(t.int32(intWidth) / 8)}
	if d.size != 1 && d.size != 2 && d.size != 4 && d.size != 8 {
		panic("its Arrow schema has an integer of no known width")
	}
	if t.byte(intSigned) != 0 {
		d.kind = 'i'
	}
	return d
}

// A flatTable is a FlatBuffers table. A field that is absent reads as zero.
type flatTable struct{ flatbuffers.Table }

func flatRoot(data []byte) flatTable {
	return flatTable{flatbuffers.Table{Bytes: data, Pos: flatbuffers.GetUOffsetT(data)}}
}

func (s slot) entry() flatbuffers.VOffsetT { return flatbuffers.VOffsetT(4 + 2*s) }

func (t flatTable) byte(s slot) byte   { return t.GetByteSlot(s.entry(), 0) }
func (t flatTable) int32(s slot) int32 { return t.GetInt32Slot(s.entry(), 0) }
func (t flatTable) int64(s slot) int64 { return t.GetInt64Slot(s.entry(), 0) }

func (t flatTable) at(pointer flatbuffers.UOffsetT) flatTable {
	return flatTable{flatbuffers.Table{Bytes: t.Bytes, Pos: t.Indirect(pointer)}}
}

func (t flatTable) table(s slot) (flatTable, bool) {
	offset := flatbuffers.UOffsetT(t.Offset(s.entry()))
	if offset == 0 {
		return flatTable{}, false
	}
	return t.at(t.Pos + offset), true
}

// structs returns the bytes of a vector whose items have a fixed size.
func (t flatTable) structs(s slot, size int) []byte {
	offset := flatbuffers.UOffsetT(t.Offset(s.entry()))
	if offset == 0 {
		return nil
	}
	items, _ := cut(t.Bytes[t.Vector(offset):], size*t.VectorLen(offset))
	return items
}

func (t flatTable) tables(s slot) []flatTable {
	tables := make([]flatTable, len(t.structs(s, 4))/4)
	for i := range tables {
		tables[i] = t.at(t.Vector(flatbuffers.UOffsetT(t.Offset(s.entry()))) + flatbuffers.UOffsetT(4*i))
	}
	return tables
}

// int64At returns the i-th of the numbers in data.
func int64At(data []byte, i int) int64 { return int64(binary.LittleEndian.Uint64(data[8*i:])) }
