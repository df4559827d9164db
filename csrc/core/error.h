#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace onnxrnn {

// A caller's mistake. The message names the argument, what was expected and what came.
class ArgumentError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// Attribute strings come from model files, so their control characters must not reach a terminal.
inline std::string in_quotes(std::string_view text) {
  std::string result = "'";
  for (const char letter : text) result += letter < ' ' || letter > '~' ? '?' : letter;
  return result + "'";
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw ArgumentError(message.str());
}

}  // namespace onnxrnn
