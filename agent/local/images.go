package local

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vkubelet/vkubelet/provider"
)

func imagesCommand() Command {
	return Command{
		Name: "images", Summary: "list, import or remove this node's container images", usage: "[flags]",
		details: "It asks the agent on this host, and needs no API server or registry. Imported images are never collected.",
		define: func(flags *pflag.FlagSet) action {
			a := new(imagesAction)
			a.define(flags)
			return a
		},
		subcommands: []Command{importCommand(), {
			Name: "remove", Summary: "remove images that no pod uses", usage: "NAME...",
			details: "A name is spelt as in a pod, or is an ID or the start of one. An image that has other tags only loses this one.",
			define:  func(*pflag.FlagSet) action { return removeAction{} },
		}},
	}
}

type imagesAction struct{ output }

// imageList is what -o json and -o yaml give.
type imageList struct {
	Items []provider.Image `json:"items"`
}

func (s *Session) listImages(ctx context.Context) ([]provider.Image, error) {
	return call[[]provider.Image](ctx, s, http.MethodGet, agentURL("/images", nil), promptTimeout)
}

func (a *imagesAction) run(ctx context.Context, s *Session, args []string) error {
	if len(args) > 0 {
		return usagef("unknown command %q: images has import and remove", args[0])
	}
	images, err := s.listImages(ctx)
	switch {
	case err != nil:
		return err
	case a.isDocument():
		return writeDocument(s.Stdout, a.format, imageList{Items: append([]provider.Image{}, images...)})
	case len(images) == 0 && a.format != formatName:
		fmt.Fprintln(s.Stderr, "No images found")
		return nil
	}
	header := []string{"NAME", "ID", "SIZE", "SOURCE", "PODS"}
	if a.format == formatWide {
		header = append(header, "USED BY")
	}
	var rows [][]string
	for _, image := range images {
		source := "pulled"
		if image.Imported {
			source = "imported"
		}
		for _, name := range imageNames(image) {
			row := []string{name, shortID(image.ID), humanBytes(image.SizeBytes), source, strconv.Itoa(len(image.Pods)), cmp.Or(strings.Join(image.Pods, ","), none)}
			if a.format == formatName {
				row = row[:1]
			} else {
				row = row[:len(header)]
			}
			rows = append(rows, row)
		}
	}
	return a.writeTable(s.Stdout, header, rows)
}

// imageNames returns the best names that an image has: its tags, or its digests, or its ID.
func imageNames(image provider.Image) []string {
	switch {
	case len(image.RepoTags) > 0:
		return image.RepoTags
	case len(image.RepoDigests) > 0:
		return image.RepoDigests
	}
	return []string{image.ID}
}

func shortID(id string) string {
	id = strings.TrimPrefix(id, "sha256:")
	return id[:min(len(id), 12)]
}

func (*imagesAction) suggest(_ context.Context, _ *Session, flag string, _ []string) []string {
	if flag == "output" {
		return formats()
	}
	return nil
}

type removeAction struct{}

func (removeAction) run(ctx context.Context, s *Session, names []string) error {
	if len(names) == 0 || slices.Contains(names, "") {
		return usagef("name the images to remove")
	}
	return s.tryEach(names, func(name string) error {
		removed, err := call[provider.RemovedImage](ctx, s, http.MethodDelete, agentURL("/images", url.Values{"name": {name}}), answerTimeout)
		for _, gone := range removed.Names {
			fmt.Fprintln(s.Stdout, "Untagged", gone)
		}
		if removed.ID != "" {
			fmt.Fprintf(s.Stdout, "Removed %s, which freed %s\n", shortID(removed.ID), humanBytes(removed.FreedBytes))
		}
		return err
	})
}

// suggest gives an image with no tag by its ID, since shells split words at a digest's @.
func (removeAction) suggest(ctx context.Context, s *Session, _ string, args []string) (names []string) {
	images, _ := s.listImages(ctx)
	for _, image := range images {
		names = append(names, image.RepoTags...)
		if len(image.RepoTags) == 0 {
			names = append(names, shortID(image.ID))
		}
	}
	return without(names, args)
}
