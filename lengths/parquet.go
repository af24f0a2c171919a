package lengths

import (
	"encoding/binary"
	"errors"

	"github.com/parquet-go/parquet-go/deprecated"
	"github.com/parquet-go/parquet-go/encoding/thrift"
	"github.com/parquet-go/parquet-go/format"

	"github.com/lockstep/lockstep/internal/hint"
)

const parquetMagic = "PAR1"

// readParquet reads the row groups that the footer lists.
func readParquet(f *file, in *input) (err error) {
	defer guard(&err)
	if err := in.spool(); err != nil {
		return err
	}
	footer, err := parquetFooter(in)
	if err != nil {
		return err
	}
	columns := parquetColumns(footer.Schema)
	p, err := project(columns, f.Options)
	if err != nil {
		return err
	}
	return f.readBatches(p, func(yield func(batch, error) bool) {
		for _, group := range footer.RowGroups {
			one := batch{rows: int(group.NumRows)}
			for i := range group.Columns {
				one.bytes += max(0, group.Columns[i].MetaData.TotalCompressedSize)
			}
			one.scan = func(column int, zeros bool, visit func(*cell) error) error {
				c := &columns[column]
				return c.scan(in, &group.Columns[c.leaf].MetaData, zeros, visit)
			}
			if !yield(one, nil) {
				return
			}
		}
	})
}

// parquetFooter reads the metadata, which the file ends with, before its size and the magic.
func parquetFooter(in *input) (*format.FileMetaData, error) {
	tail, err := in.readAt(max(0, in.size-8), 8)
	if err != nil {
		return nil, err
	}
	if string(tail[4:]) != parquetMagic {
		return nil, hint.With(errors.New("the file is cut short: it has no Parquet footer"),
			"copy it again, or close the writer that made it")
	}
	size := int64(binary.LittleEndian.Uint32(tail))
	data, err := in.readAt(in.size-8-size, size)
	if err != nil {
		return nil, err
	}
	var footer format.FileMetaData
	if err := thrift.NewDecoder(new(thrift.CompactProtocol).NewReaderFromBytes(data)).Decode(&footer); err != nil {
		return nil, damaged("its Parquet footer does not decode")
	}
	var rows int64
	for _, group := range footer.RowGroups {
		if rows += group.NumRows; group.NumRows < 0 || group.NumRows > footer.NumRows {
			rows = -1
			break
		}
	}
	if rows != footer.NumRows || rows < 0 {
		return nil, damaged("its row groups do not add up to its %d rows", footer.NumRows)
	}
	if rows > maxRows {
		return nil, errTooManyRows
	}
	return &footer, nil
}

// A parquetColumn is a top-level field. Its levels mean something only if it is one value
// or one flat list.
//
// Each value in a page has a repetition level, 0 if it starts a row, and a definition level,
// which counts how many of the optional and repeated nodes above it exist.
type parquetColumn struct {
	field
	leaf      int // index of its column chunk in each row group
	itemLevel int // the definition level from which a list has an item; 0 for no list
	fullLevel int // the level at which the value is not null
}

// parquetColumns reads the schema, a tree laid out depth first.
func parquetColumns(schema []format.SchemaElement) []parquetColumn {
	var columns []parquetColumn
	leaves := 0
	for rest := schema[1:]; len(rest) > 0; {
		firstLeaf, size := leaves, 0
		for open := 1; open > 0; size++ {
			children := max(0, int(rest[size].NumChildren.V))
			if open += children - 1; children == 0 {
				leaves++
			}
		}
		c := describeParquet(rest[:size])
		c.leaf = firstLeaf
		columns, rest = append(columns, c), rest[size:]
	}
	return columns
}

// describeParquet tells what a top-level field holds, given its nodes. A list is a group,
// a repeated group and a leaf; older writers leave out one or both of the groups.
func describeParquet(nodes []format.SchemaElement) parquetColumn {
	c := parquetColumn{field: field{name: nodes[0].Name}}
	repeats := 0
	for _, node := range nodes {
		if node.RepetitionType.V != format.Required {
			c.fullLevel++
		}
		if node.RepetitionType.V == format.Repeated {
			repeats, c.itemLevel = repeats+1, c.fullLevel
		}
	}
	c.content, c.dtype = parquetType(&nodes[len(nodes)-1])
	switch {
	case len(nodes) > 1 && (nodes[0].NumChildren.V > 1 || nodes[1].RepetitionType.V != format.Repeated):
		c.content = aRecord
	case len(nodes) > 3 && repeats > 1 && nodes[2].NumChildren.V == 1, len(nodes) <= 3 && repeats > 1:
		c.content = aNestedList
	case len(nodes) > 3:
		c.content = aRecordList
	case repeats == 1:
		c.content = listOf(c.content)
	}
	return c
}

func parquetType(leaf *format.SchemaElement) (content, dtype) {
	kind := byte('i')
	if old := leaf.ConvertedType; old.Valid && deprecated.Uint8 <= old.V && old.V <= deprecated.Uint64 {
		kind = 'u'
	} else if old.Valid && deprecated.Decimal <= old.V && old.V <= deprecated.TimestampMicros {
		return aOtherType, dtype{}
	}
	switch logical := leaf.LogicalType.Value.(type) {
	case *format.NullType:
		return aNull, dtype{kind: kind, size: 4}
	case *format.DecimalType, *format.DateType, *format.TimeType, *format.TimestampType, *format.Float16Type:
		return aOtherType, dtype{}
	case *format.IntType:
		if !logical.IsSigned {
			kind = 'u'
		}
	}
	switch leaf.Type.V {
	case format.Boolean:
		return aBoolean, dtype{kind: 'b', size: 1}
	case format.Int32:
		return aNumber, dtype{kind: kind, size: 4}
	case format.Int64:
		return aNumber, dtype{kind: kind, size: 8}
	case format.Float:
		return aNumber, dtype{kind: 'f', size: 4}
	case format.Double:
		return aNumber, dtype{kind: 'f', size: 8}
	case format.ByteArray:
		return aText, dtype{}
	}
	return aOtherType, dtype{}
}

// scan visits the rows of one column chunk.
func (c *parquetColumn) scan(in *input, chunk *format.ColumnMetaData, zeros bool, visit func(*cell) error) error {
	lists := listCounter{parquetColumn: c, zeros: zeros, visit: visit}
	for p, err := range c.pages(in, chunk, zeros || c.itemLevel == 0) {
		switch {
		case err != nil:
		case c.itemLevel == 0:
			err = c.scanValues(p, visit)
		default:
			err = lists.count(p)
		}
		if err != nil {
			return err
		}
	}
	return lists.endRow()
}

func (c *parquetColumn) scanValues(p *page, visit func(*cell) error) error {
	var row cell
	for left := p.count; left > 0; {
		level, n := p.definitions.take(left)
		left -= n
		for range n {
			if row.null = level < c.fullLevel; !row.null {
				row.raw = p.values.next()
			}
			if err := visit(&row); err != nil {
				return err
			}
		}
	}
	return nil
}

// A listCounter finds the sizes of lists from their levels. Those are stored as runs, so a
// row costs a few steps however many tokens it has. A row may go on in the next page.
type listCounter struct {
	*parquetColumn
	zeros bool
	visit func(*cell) error
	row   cell
	inRow bool
}

func (l *listCounter) count(p *page) error {
	for left := p.count; left > 0; {
		repetition, n := p.repetitions.take(left)
		left -= n
		for n > 0 {
			most := n
			if repetition == 0 {
				if err := l.endRow(); err != nil {
					return err
				}
				l.inRow, most = true, 1
			}
			level, items := p.definitions.take(most)
			n -= items
			switch {
			case !l.inRow, level > l.fullLevel, repetition > 0 && level < l.itemLevel:
				return damaged("the levels of %s are inconsistent", subject(l.name))
			case level < l.itemLevel:
				l.row.null, items = level < l.itemLevel-1, 0
			case level < l.fullLevel:
				l.row.tally.zeros += items
			case l.zeros:
				l.row.tally.zeros += p.values.zeros(items)
			}
			l.row.tally.items += items
		}
	}
	return nil
}

func (l *listCounter) endRow() error {
	if !l.inRow {
		return nil
	}
	err := l.visit(&l.row)
	l.row = cell{}
	return err
}
