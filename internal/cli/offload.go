package cli

import "github.com/spf13/cobra"

func offloadCommand() *cobra.Command {
	return &cobra.Command{Use: "offload", Hidden: true}
}
