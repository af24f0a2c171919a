// Package lengths reads the length of every sample in a tokenized dataset.
//
// It reads JSON Lines, JSON arrays, CSV, plain numbers, Parquet, Arrow, .npy and Megatron
// indexes, and tells them apart by content. Tokens are counted, and are kept only for a bounded
// random sample of rows if one is asked for. Memory therefore grows with rows alone.
//
// # Words
//
//   - A row is one sample. Rows are numbered from 0 through all files, as Hugging Face's
//     load_dataset numbers them.
//   - A row's length is its number of tokens, padding left out.
//   - A term is a column that adds to the length: a list of tokens, or a number.
//   - A mask is a list beside a term's tokens, zero where they are padding.
//   - A token is labelled unless its label is -100, or a loss mask has 0 for it.
//   - A group is the rows that have one value in the group column.
//   - A split is a named part of a directory's data, such as train or test.
//   - A block is a run of one file's rows that one goroutine reads.
//
// # Stages
//
//	paths ─dataset→ files ─source, sniff→ a format's reader ─rows→ blocks ─assemble→ Table
//
// Blocks finish in any order and are joined in the order of their rows. The table, and
// which of several faults is reported, do not depend on the number of threads.
package lengths
