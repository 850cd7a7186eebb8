# Completion of vkubelet for bash. The program itself works out the suggestions.

_vkubelet() {
  # COMP_WORDS is split at = and :, which flags and the names of images contain.
  local line=${COMP_LINE:0:COMP_POINT} words word
  IFS=$' \t' read -r -a words <<<"$line"
  [[ $line == *[[:blank:]] ]] && words+=("")

  # Bash replaces only what follows the last of those.
  local partial=${words[${#words[@]} - 1]} breaks=${COMP_WORDBREAKS//[^=:]/} kept=
  [[ $breaks ]] && kept=${partial%"${partial##*["$breaks"]}"}

  COMPREPLY=()
  while IFS=$'\t' read -r word _; do
    if [[ $word == :files ]]; then
      compopt -o default 2>/dev/null
    else
      COMPREPLY+=("${word#"$kept"}")
    fi
  done < <("${words[0]/#\~\//$HOME/}" __complete "${words[@]:1}" 2>/dev/null)
}

complete -F _vkubelet vkubelet
