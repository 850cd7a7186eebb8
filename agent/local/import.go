package local

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/provider"
)

func importCommand() Command {
	return Command{
		Name: "import", Summary: "import images from docker save or OCI archives", usage: "FILE... [flags]",
		details: "An archive may be compressed, and - is standard input. Any pod may use its images, and they are never collected.\nCtrl-C abandons the import.",
		define: func(flags *pflag.FlagSet) action {
			a := new(importAction)
			flags.StringVar(&a.name, "name", "", "a name for the archive's only image, in place of any that it has; with no tag, it takes the archive's")
			flags.BoolVarP(&a.quiet, "quiet", "q", false, "show no progress")
			return a
		},
	}
}

type importAction struct {
	name  string
	quiet bool
}

func (a *importAction) run(ctx context.Context, s *Session, files []string) error {
	switch {
	case len(files) == 0:
		return usagef("name the archives to import, or give - for standard input")
	case len(files) > 1 && a.name != "":
		return usagef("--name takes one archive at a time")
	}
	return s.tryEach(files, func(path string) error {
		archive, label := s.Stdin, "standard input"
		if path != "-" {
			file, err := os.Open(path)
			if err != nil {
				return err
			}
			defer file.Close()
			archive, label = file, path
		}
		images, err := a.importFile(ctx, s, archive, label)
		if _, interrupted := errors.AsType[exitCode](err); interrupted {
			s.complain(fmt.Errorf("abandoned the import of %s", label))
		}
		if err != nil {
			return fmt.Errorf("cannot import %s: %w", label, err)
		}
		for _, image := range images {
			for _, name := range imageNames(image) {
				fmt.Fprintf(s.Stdout, "Imported %s (%s, %s)\n", name, shortID(image.ID), humanBytes(image.SizeBytes))
			}
		}
		return nil
	})
}

func (a *importAction) importFile(ctx context.Context, s *Session, archive *os.File, label string) ([]provider.Image, error) {
	info, err := archive.Stat()
	switch {
	case err != nil:
		return nil, err
	case info.IsDir():
		return nil, errors.New("it is a folder; for an OCI layout, pipe `tar -C FOLDER -c .` to `images import -`")
	case term.IsTerminal(int(archive.Fd())):
		return nil, errors.New("it is a terminal; pipe an archive to this command, or name a file")
	}
	progress := &progressLine{w: s.Stderr, archive: label}
	if a.quiet {
		progress.w = io.Discard
	}
	if info.Mode().IsRegular() {
		progress.archiveBytes = info.Size()
	}
	defer progress.clear()

	ctx, fail, stop := untilSignal(ctx)
	defer stop()
	// A request only ends once its body's Read has, and that of a pipe's file cannot be interrupted.
	body, feed := io.Pipe()
	context.AfterFunc(ctx, func() { _ = body.Close() })
	go func() {
		_, err := io.Copy(feed, watchedReader{archive, fail})
		_ = feed.CloseWithError(err)
	}()
	images, err := a.upload(ctx, s, body, progress)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return images, err
}

func (a *importAction) upload(ctx context.Context, s *Session, archive io.ReadCloser, progress *progressLine) ([]provider.Image, error) {
	answer, err := s.open(ctx, http.MethodPost, agentURL("/images", url.Values{"name": {a.name}}), archive, promptTimeout)
	if err != nil {
		return nil, err
	}
	defer answer.Close()
	for events := json.NewDecoder(answer); ; {
		var event httpapi.ImportEvent
		switch err := events.Decode(&event); {
		case err != nil:
			return nil, fmt.Errorf("lost the agent: %w", err)
		case event.Error != "":
			return nil, errors.New(event.Error)
		case event.Progress == nil:
			return event.Images, nil
		}
		progress.show(*event.Progress)
	}
}

func (*importAction) suggest(_ context.Context, _ *Session, flag string, _ []string) []string {
	if flag == "" {
		return []string{fileNames}
	}
	return nil
}
