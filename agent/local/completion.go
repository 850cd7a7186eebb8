package local

import (
	"context"
	"embed"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
)

// CompleteCommand is the hidden command that the completion scripts call.
const CompleteCommand = "__complete"

const (
	// fileNames, as the only suggestion, has the shell complete the names of files.
	fileNames = ":files"
	// completeTimeout keeps an agent that hangs from hanging the shell.
	completeTimeout = 2 * time.Second
)

// The packages install these same files.
//
//go:embed completion
var scripts embed.FS

func completionCommand() Command {
	return Command{
		Name: "completion", Summary: "print the completion script for bash, zsh or fish", usage: "SHELL",
		details: "The packages install these scripts. Otherwise, have the shell source this command's output at its start.\n" +
			"The names of pods and images are completed in a shell of root's, or of the agent's user.",
		define: func(*pflag.FlagSet) action { return completionAction{} },
	}
}

type completionAction struct{}

func shells() []string { return []string{"bash", "fish", "zsh"} }

func (completionAction) run(_ context.Context, s *Session, args []string) error {
	if len(args) != 1 || !slices.Contains(shells(), args[0]) {
		return usagef("completion takes one of %s", strings.Join(shells(), ", "))
	}
	if !regexp.MustCompile(`^\w[\w.-]*$`).MatchString(s.Program) {
		return fmt.Errorf("a script cannot name the program %q: use letters, digits and ._-", s.Program)
	}
	script, err := scripts.ReadFile("completion/vkubelet." + args[0])
	if err == nil {
		_, err = io.WriteString(s.Stdout, strings.ReplaceAll(string(script), "vkubelet", s.Program))
	}
	return err
}

func (completionAction) suggest(_ context.Context, _ *Session, _ string, args []string) []string {
	if len(args) > 0 {
		return nil
	}
	return shells()
}

// Suggestion is a word that may come next on a command line.
type Suggestion struct {
	Word, Meaning string
}

// Complete prints what the last of the words may become, a line for each, with any meaning after
// a tab. The words follow the program's name, and others are the suggestions for any but a local command.
func Complete(ctx context.Context, s *Session, others []Suggestion, words []string) {
	if len(words) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, completeTimeout)
	defer cancel()
	before, partial := words[:len(words)-1], words[len(words)-1]

	found := others
	for _, command := range Commands() {
		if len(before) > 0 && before[0] == command.Name {
			found = command.complete(ctx, s, before[1:], partial)
		}
	}
	slices.SortFunc(found, func(a, b Suggestion) int { return strings.Compare(a.Word, b.Word) })
	for _, suggestion := range slices.Compact(found) {
		if suggestion.Word == fileNames || strings.HasPrefix(suggestion.Word, partial) {
			fmt.Fprintln(s.Stdout, strings.TrimSuffix(printable(suggestion.Word)+"\t"+suggestion.Meaning, "\t"))
		}
	}
}

func (c Command) complete(ctx context.Context, s *Session, before []string, partial string) (found []Suggestion) {
	c, before = c.resolve(before)
	flags, action := c.newFlags()
	// start is the part of the word that comes before the value.
	var flag, start string
	if len(before) > 0 {
		if name, end := valueFlag(flags, before[len(before)-1]); name != "" && end == before[len(before)-1] && !strings.HasSuffix(end, "=") {
			flag = name
			before = before[:len(before)-1]
		}
	}
	if flags.Parse(before) != nil || flags.ArgsLenAtDash() >= 0 {
		return nil
	}

	switch {
	case flag != "":
	case strings.HasPrefix(partial, "-"):
		if flag, start = valueFlag(flags, partial); flag == "" || strings.HasPrefix(start, "--") && !strings.HasSuffix(start, "=") {
			return flagNames(flags)
		}
	case c.takesPod && flags.NArg() == 0 && strings.HasPrefix(partial, "pod/"):
		start = "pod/"
	case len(before) == 0:
		for _, sub := range c.subcommands {
			found = append(found, Suggestion{sub.Name, sub.Summary})
		}
	}
	for _, value := range action.suggest(ctx, s, flag, flags.Args()) {
		found = append(found, Suggestion{Word: start + value})
	}
	return found
}

// valueFlag returns the flag in a word that takes a value, if any, and the part of the
// word before that value: --name, --name=, -itc or -c=.
func valueFlag(flags *pflag.FlagSet, word string) (name, start string) {
	takesValue := func(f *pflag.Flag) bool { return f != nil && f.NoOptDefVal == "" }
	end := 0
	if long, isLong := strings.CutPrefix(word, "--"); isLong {
		long, _, _ = strings.Cut(long, "=")
		if takesValue(flags.Lookup(long)) {
			name, end = long, len("--"+long)
		}
	} else if strings.HasPrefix(word, "-") {
		for i := 1; i < len(word) && name == ""; i++ {
			if f := flags.ShorthandLookup(word[i : i+1]); takesValue(f) {
				name, end = f.Name, i+1
			}
		}
	}
	if name != "" && strings.HasPrefix(word[end:], "=") {
		end++
	}
	return name, word[:end]
}

func flagNames(flags *pflag.FlagSet) []Suggestion {
	found := []Suggestion{{"--help", "describe the command"}}
	flags.VisitAll(func(f *pflag.Flag) {
		found = append(found, Suggestion{"--" + f.Name, f.Usage})
		if f.Shorthand != "" {
			found = append(found, Suggestion{"-" + f.Shorthand, f.Usage})
		}
	})
	return found
}
