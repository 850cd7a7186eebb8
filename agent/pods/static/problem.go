package static

import (
	"log/slog"
	"strings"
)

type problemKind int

const (
	badFile problemKind = iota
	badUpdate
	duplicatePod
	ignoredFields
	ignoredFile
	unreadablePath
	unsaved
	unwatched
)

// problem is something that the operator should know about a file.
type problem struct {
	kind problemKind
	path string
	err  error
	// version tells apart two contents of a file that have the same error.
	version version
}

type problemKey struct {
	kind          problemKind
	path, message string
	version       version
}

func (p problem) key() problemKey {
	key := problemKey{kind: p.kind, path: p.path, version: p.version}
	// The error of a save names a temporary file, which is another each time.
	if p.kind != unsaved {
		key.message = p.err.Error()
	}
	return key
}

func (p problem) log(log *slog.Logger) {
	log = log.With("path", p.path, "error", p.err)
	switch p.kind {
	case badFile:
		log.Error("cannot use a static pod's manifest")
	case badUpdate:
		log.Error("cannot use a static pod's manifest; its last good version stays in force")
	case duplicatePod:
		log.Error("ignoring a second manifest of a static pod")
	case ignoredFields:
		log.Warn("ignoring fields of a static pod's manifest")
	case ignoredFile:
		log.Info("ignoring a file among the static pods' manifests")
	case unreadablePath:
		log.Error("cannot read the static pods' manifests; the pods stay as they are")
	case unsaved:
		log.Warn("cannot keep the last good versions of the static pods' manifests")
	case unwatched:
		log.Warn("cannot watch the static pods' manifests; reading them periodically instead")
	}
}

// summarize joins the first few messages, so that a file's errors fit one line of the log.
func summarize(messages []string) string {
	const maxMessages, maxLength = 10, 500
	var shown []string
	for _, message := range messages[:min(len(messages), maxMessages)] {
		if len(message) > maxLength {
			message = strings.ToValidUTF8(message[:maxLength], "") + "..."
		}
		shown = append(shown, message)
	}
	if len(messages) > maxMessages {
		shown = append(shown, "and more")
	}
	return strings.Join(shown, "; ")
}
