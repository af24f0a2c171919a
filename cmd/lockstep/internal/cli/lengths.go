package cli

import (
	"bufio"
	"io"
	"strconv"

	"github.com/spf13/cobra"
)

func lengthsCommand() *cobra.Command {
	var data dataFlags
	cmd := &cobra.Command{
		Use:   "lengths DATA...",
		Short: "Print the length of every sample in a tokenized dataset",
		Long: `Print the length in tokens of every sample, one a line, in the order of the rows.

DATA is files, directories and globs, or - for standard input. The formats are JSON Lines, JSON
arrays, CSV, TSV, Parquet, Arrow, Hugging Face directories, Megatron .idx, .npy and one length
a line, also under gzip, zstd or bzip2. Padding is left out where a row has an attention mask.`,
		Example: `  lockstep lengths train.jsonl > lengths.txt
  lockstep lengths 'data/train-*.parquet'
  lockstep lengths saved_dataset --split test
  lockstep lengths pairs.jsonl --column chosen_input_ids+rejected_input_ids`,
		Args: cobra.MinimumNArgs(1),
		RunE: work(func(cmd *cobra.Command, paths []string) error {
			table, err := data.read(cmd, paths)
			if err != nil {
				return err
			}
			return printLengths(cmd.OutOrStdout(), table.Lengths)
		}),
	}
	data.register(cmd)
	return cmd
}

func printLengths(out io.Writer, lengths []int32) error {
	w := bufio.NewWriterSize(out, 64<<10)
	for _, length := range lengths {
		line := strconv.AppendInt(w.AvailableBuffer(), int64(length), 10)
		if _, err := w.Write(append(line, '\n')); err != nil {
			return err
		}
	}
	return w.Flush()
}
