package cli

import (
	"context"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/agent/local"
	"github.com/vkubelet/vkubelet/telemetry"
)

// localCommands parse their own flags, which are kubectl's.
func (in *invocation) localCommands(app *cli.App) (commands []*cli.Command) {
	add := func(command cli.Command, run func(context.Context, *local.Session, []string) int) {
		command.SkipFlagParsing = true
		command.HideHelp = true
		command.Action = func(c *cli.Context) error {
			// The commands report every failure themselves.
			telemetry.RouteLibraries(slog.New(slog.DiscardHandler))
			session := &local.Session{Program: in.program.Name, Stdin: os.Stdin, Stdout: in.stdout, Stderr: in.stderr, StateDir: in.stateDir}
			in.exitCode = run(c.Context, session, c.Args().Slice())
			return nil
		}
		commands = append(commands, &command)
	}
	for _, command := range local.Commands() {
		add(cli.Command{
			Name: command.Name, Usage: command.Summary, Description: command.Help(in.program.Name), CustomHelpTemplate: "{{.Description}}",
		}, command.Run)
	}
	add(cli.Command{Name: local.CompleteCommand, Hidden: true}, func(ctx context.Context, session *local.Session, words []string) int {
		if last := len(words) - 1; last > 0 {
			words = append(commandFirst(app, words[:last]), words[last])
		}
		local.Complete(ctx, session, appSuggestions(app, words), words)
		return 0
	})
	return commands
}

// appSuggestions returns what the last of the words may be, unless they are a local command's.
func appSuggestions(app *cli.App, words []string) (found []local.Suggestion) {
	for _, command := range app.VisibleCommands() {
		switch {
		case len(words) == 1, len(words) == 2 && words[0] == "help":
			found = append(found, local.Suggestion{Word: command.Name, Meaning: command.Usage})
		case len(words) > 1 && words[0] == command.Name:
			for _, flag := range command.VisibleFlags() {
				if documented, ok := flag.(cli.DocGenerationFlag); ok {
					found = append(found, local.Suggestion{Word: "--" + flag.Names()[0], Meaning: documented.GetUsage()})
				}
			}
		}
	}
	return found
}

// isLocalCommand reports whether the arguments are for a command that has flags of its own.
func isLocalCommand(app *cli.App, args []string) bool {
	if len(args) == 0 {
		return false
	}
	command := app.Command(args[0])
	return command != nil && command.SkipFlagParsing
}

// commandFirst moves a namespace flag that comes before a local command, as kubectl allows, behind it.
func commandFirst(app *cli.App, args []string) []string {
	if len(args) == 0 {
		return args
	}
	flagWords := 0
	switch flag := args[0]; {
	case flag == "-n", flag == "--namespace":
		flagWords = 2
	case flag == "-A", flag == "--all-namespaces", strings.HasPrefix(flag, "-n"), strings.HasPrefix(flag, "--namespace="):
		flagWords = 1
	}
	if flagWords >= len(args) || !isLocalCommand(app, args[flagWords:]) {
		return args
	}
	return slices.Concat([]string{args[flagWords]}, args[:flagWords], args[flagWords+1:])
}

// stateDir finds the directory as doctor and reset do, but says nothing of how.
func (in *invocation) stateDir() (string, error) {
	quiet := *in
	quiet.stderr = io.Discard
	return config.StateDir(in.program, quiet.withServiceSettings(in.program.EnvFile()))
}
