package reshard

import "encoding/binary"

// A kind is the first tensor of a stack, and the number of tensors that it stands for.
type kind struct {
	Tensor
	count int64
}

// bytesOf returns the size of the same box of all the tensors.
func (k kind) bytesOf(b Box) int64 { return k.count * b.elements() * int64(k.ElementSize) }

// stack sorts tensors into stacks of like ones, in the order of their first tensors.
func stack(tensors []Tensor) (stacks [][]int) {
	type key struct {
		shape                 string
		elementSize, from, to int
	}
	index, lists := map[key]int{}, shardLists{map[shardSlice]int{}, map[string]int{}}
	for i, t := range tensors {
		k := key{string(appendList(nil, t.Shape)), t.ElementSize, lists.number(t.From), lists.number(t.To)}
		if _, known := index[k]; !known {
			index[k], stacks = len(stacks), append(stacks, nil)
		}
		stacks[index[k]] = append(stacks[index[k]], i)
	}
	return stacks
}

// apart puts each of n tensors in a stack of its own.
func apart(n int) [][]int {
	stacks := make([][]int, n)
	for i := range stacks {
		stacks[i] = []int{i}
	}
	return stacks
}

// shardLists numbers lists of shards, with one number for equal lists. It reads a slice only once,
// however many tensors share it.
type shardLists struct {
	bySlice   map[shardSlice]int
	byContent map[string]int
}

type shardSlice struct {
	first  *Shard
	length int
}

func (l shardLists) number(shards []Shard) int {
	if len(shards) == 0 {
		return 0
	}
	slice := shardSlice{&shards[0], len(shards)}
	if l.bySlice[slice] == 0 {
		var content []byte
		for _, s := range shards {
			content = appendList(appendList(appendList(content, s.Start), s.Size), s.Ranks)
		}
		if l.byContent[string(content)] == 0 {
			l.byContent[string(content)] = len(l.byContent) + 1
		}
		l.bySlice[slice] = l.byContent[string(content)]
	}
	return l.bySlice[slice]
}

// appendList adds numbers to a key, after their count so that no two keys run together.
func appendList[T int | int64](key []byte, numbers []T) []byte {
	key = binary.AppendUvarint(key, uint64(len(numbers)))
	for _, n := range numbers {
		key = binary.AppendUvarint(key, uint64(n))
	}
	return key
}
