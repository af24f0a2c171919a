package cli

import "github.com/spf13/cobra"

func scheduleCommand() *cobra.Command {
	return &cobra.Command{Use: "schedule", Hidden: true}
}
