package tools

import (
	"context"
	"fmt"
	"io"
)

const (
	apptainerVersion = "1.4.5"
	passtVersion     = "2025_06_11.0293c6f"
)

// InstallApptainer returns the folder of a pinned Apptainer and pasta, which work once
// it is mounted at prefix. Without micromamba it returns "", and the host's must do.
func InstallApptainer(ctx context.Context, prefix string, progress io.Writer) (string, error) {
	if !useConda() {
		return "", nil
	}
	root, err := cacheDir()
	if err != nil {
		return "", err
	}
	name := fmt.Sprintf("apptainer-%s-passt-%s", apptainerVersion, passtVersion)
	return cache{dir: root, progress: progress}.ensure(ctx, name, func(ctx context.Context, dir string) error {
		fmt.Fprintf(progress, "Installing Apptainer and pasta from conda-forge into %s.\n", root)
		return fetch(ctx, dir, "--relocate-prefix="+prefix, "apptainer="+apptainerVersion, "passt="+passtVersion)
	})
}
