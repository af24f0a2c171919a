package cli

import "github.com/spf13/cobra"

func reshardCommand() *cobra.Command {
	return &cobra.Command{Use: "reshard", Hidden: true}
}
