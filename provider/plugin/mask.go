package plugin

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// fragment is how many characters in a row give a value away.
const fragment = 4

var (
	// filler is what quoting and wrapping add to a value, or change in it.
	filler = regexp.MustCompile(`[[:punct:][:space:][:cntrl:]]+`)
	// escaped finds a character that is given by its number.
	escaped = regexp.MustCompile(`\\[xuU0-7]|%[[:xdigit:]]{2}|&#?\w+;`)
)

func secretFiles(volume *v1.Volume, files []provider.File) (values [][]byte) {
	all := volume.Secret != nil || volume.Projected != nil &&
		slices.ContainsFunc(volume.Projected.Sources, func(s v1.VolumeProjection) bool { return s.Secret != nil })
	for _, file := range files {
		if all || file.Token {
			values = append(values, file.Data)
		}
	}
	return values
}

func secretVariables(spec *v1.Container, vars []provider.EnvVar) (values [][]byte) {
	for _, variable := range vars {
		named := slices.ContainsFunc(spec.Env, func(e v1.EnvVar) bool {
			return e.Name == variable.Name && e.ValueFrom != nil && e.ValueFrom.SecretKeyRef != nil
		})
		imported := slices.ContainsFunc(spec.EnvFrom, func(from v1.EnvFromSource) bool {
			return from.SecretRef != nil && strings.HasPrefix(variable.Name, from.Prefix)
		})
		if named || imported {
			values = append(values, []byte(variable.Value))
		}
	}
	return values
}

// mask redacts each word that has a part in one of the values, however that is quoted,
// wrapped or cut short. It fails for a value of punctuation alone, which cannot be found so.
func mask(text string, values [][]byte) (masked string, ok bool) {
	if len(values) == 0 {
		return text, true
	}
	words := strings.Fields(text)
	var bare []byte
	var wordAt []int
	for i, word := range words {
		letters := filler.ReplaceAllString(word, "")
		bare, wordAt = append(bare, letters...), append(wordAt, slices.Repeat([]int{i}, len(letters))...)
		if escaped.MatchString(word) {
			words[i] = redacted
		}
	}
	places := map[string][]int{}
	for size := 1; size <= fragment; size++ {
		for at := 0; at+size <= len(bare); at++ {
			places[string(bare[at:at+size])] = append(places[string(bare[at:at+size])], at)
		}
	}

	for _, value := range values {
		if len(bytes.TrimSpace(value)) == 0 {
			continue
		}
		for _, form := range forms(value) {
			if form = filler.ReplaceAll(form, nil); len(form) == 0 {
				return text, false
			}
			size := min(fragment, len(form))
			for ; len(form) >= size; form = form[1:] {
				for _, at := range places[string(form[:size])] {
					for i := wordAt[at]; i <= wordAt[at+size-1]; i++ {
						words[i] = redacted
					}
				}
				delete(places, string(form[:size]))
			}
		}
	}
	return strings.Join(slices.CompactFunc(words, func(a, b string) bool { return a == redacted && b == redacted }), " "), true
}

// forms lists the ways in which a plugin may print a value.
func forms(value []byte) [][]byte {
	inJSON, _ := json.Marshal(string(value)) // every string has a JSON form
	return [][]byte{value, inJSON, base64.StdEncoding.AppendEncode(nil, value), hex.AppendEncode(nil, value), fmt.Append(nil, value)}
}
